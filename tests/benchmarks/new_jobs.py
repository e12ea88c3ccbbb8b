"""Jobs that no constant was tuned on, for `figures`. They run as those of `other_jobs` do."""

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss

from tests.benchmarks import other_jobs


def tones():
    """Dilated convolutions under GroupNorm tell the pitch of a noisy tone, with RMSprop."""
    y = torch.randint(8, (5000,))
    phases = (0.3 + 0.25 * y[:, None]) * torch.arange(32) + 7 * torch.rand(5000, 1)
    x = (phases.sin() + 1.2 * torch.randn(5000, 32))[:, None]
    layers = [nn.Conv1d(1, 32, 7, stride=2), nn.GroupNorm(4, 32), nn.GELU()]
    layers += [nn.Conv1d(32, 64, 5, dilation=2), nn.GroupNorm(4, 64), nn.GELU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 8))
    return model, x, y, cross_entropy, lambda p: torch.optim.RMSprop(p, 3e-4)


def diffusion():
    """A denoiser of a mixture of Gaussians predicts the noise at any level, with NAdam."""
    points = torch.randn(12, 16)[torch.randint(12, (9000,))] + 0.2 * torch.randn(9000, 16)
    angles, noise = 1.5 * torch.rand(9000, 1), torch.randn(9000, 16)
    x = torch.cat(
        [angles.cos() * points + angles.sin() * noise, (angles * torch.arange(8)).cos()], 1
    )
    layers = nn.Linear(24, 192), nn.Mish(), nn.Linear(192, 192), nn.LayerNorm(192), nn.Mish()
    model = nn.Sequential(*layers, nn.Linear(192, 16))
    return model, x, noise, mse_loss, lambda p: torch.optim.NAdam(p, 1e-3)


class DeepSet(nn.Module):
    def __init__(self):
        super().__init__()
        self.each = nn.Sequential(nn.Linear(6, 96), nn.ReLU(), nn.Linear(96, 128))
        self.together = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))

    def forward(self, sets):
        return self.together(self.each(sets).amax(1))


def sets():
    """Max pooling over a set of points tells which of ten kinds are in it, with Adagrad."""
    kinds = torch.randint(10, (7000, 6))
    x = torch.randn(10, 6)[kinds] + 0.5 * torch.randn(7000, 6, 6)
    y = torch.zeros(7000, 10).scatter(1, kinds, 1)
    return DeepSet(), x, y, binary_cross_entropy_with_logits, lambda p: torch.optim.Adagrad(p, 5e-3)


JOBS = {job.__name__: job for job in (tones, diffusion, sets)}


def run(name, seed, _, **options):
    return other_jobs.train_on(JOBS[name], 60, seed, options)
