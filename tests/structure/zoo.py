"""The models of docs/models.md, each as (model, example inputs). Some are cut down."""

import torch
from torch import nn
from torchvision import models, ops
from torchvision.models import detection
from torchvision.models.convnext import CNBlockConfig


class Net(nn.Module):
    def __init__(self, forward, **layers):
        super().__init__()
        self._forward = forward
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self._forward(self, *inputs)


class Tagged(nn.Identity):
    def get_extra_state(self):
        return {"tag": 7}

    def set_extra_state(self, state):
        assert state == {"tag": 7}


def images(side=32):
    return (torch.randn(4, 3, side, side),)


def vgg():
    features = models.vgg.make_layers(models.vgg.cfgs["A"], batch_norm=True)
    with torch.device("meta"):
        model = models.VGG(nn.Identity(), 10, init_weights=False)
    model.features, model.avgpool = features, nn.AdaptiveAvgPool2d(2)
    model.classifier = nn.Sequential(
        nn.Linear(2048, 256), nn.ReLU(), nn.Dropout(), nn.Linear(256, 10)
    )
    return model, images()


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(before, after):
            return nn.Sequential(
                nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU()
            )

        self.down1, self.down2, self.middle = block(3, 16), block(16, 32), block(32, 64)
        self.lift2, self.up2 = nn.ConvTranspose2d(64, 32, 2, 2), block(64, 32)
        self.lift1, self.up1 = nn.ConvTranspose2d(32, 16, 2, 2), block(32, 16)
        self.pool, self.head = nn.MaxPool2d(2), nn.Conv2d(16, 2, 1)

    def forward(self, x):
        first = self.down1(x)
        second = self.down2(self.pool(first))
        x = self.up2(torch.cat([self.lift2(self.middle(self.pool(second))), second], 1))
        return self.head(self.up1(torch.cat([self.lift1(x), first], 1)))


class TextLSTM(nn.Module):
    def __init__(self, layers=1):
        super().__init__()
        self.embed = nn.Embedding(100, 32)
        self.lstm = nn.LSTM(32, 64, layers, batch_first=True)
        self.head = nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 4))

    def forward(self, tokens):
        return self.head(self.lstm(self.embed(tokens))[0][:, -1])


def tokens():
    return torch.randint(100, (4, 12))


def tabular():
    layers = [nn.Linear(20, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(64, 1)), (torch.randn(4, 20),)


def bert():
    import transformers

    config = transformers.BertConfig(
        vocab_size=100,
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=256,
    )
    inputs = {"input_ids": tokens(), "attention_mask": torch.ones(4, 12, dtype=torch.long)}
    return transformers.BertForSequenceClassification(config), inputs


def gpt2():
    import transformers

    config = transformers.GPT2Config(
        vocab_size=100,
        n_positions=32,
        n_embd=64,
        n_layer=2,
        n_head=4,
        use_cache=False,
        bos_token_id=0,
        eos_token_id=0,
    )
    return transformers.GPT2LMHeadModel(config), {"input_ids": tokens()}


def detector():
    backbone = nn.Sequential(nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 16, 3, 2))
    backbone.out_channels = 16
    model = detection.FasterRCNN(
        backbone,
        min_size=40,
        max_size=40,
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((12, 20),), ((1.0,),)),
        box_roi_pool=ops.MultiScaleRoIAlign(["0"], 3, 1),
        box_head=detection.faster_rcnn.TwoMLPHead(16 * 9, 24),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(24, 3),
    )
    return model, (list(torch.rand(2, 3, 40, 40)),)


def with_lora(build, **options):
    import peft

    model, inputs = build()
    return peft.get_peft_model(model, peft.LoraConfig(r=8, **options)), inputs


ZOO = {
    "resnet18": lambda: (models.resnet18(num_classes=10), images()),
    "resnet50": lambda: (models.resnet50(num_classes=10), images()),
    "vgg11": vgg,
    "mobilenet_v2": lambda: (models.mobilenet_v2(num_classes=10), images(64)),
    "mobilenet_v3": lambda: (models.mobilenet_v3_small(num_classes=10), images(64)),
    "efficientnet_b0": lambda: (models.efficientnet_b0(num_classes=10), images(64)),
    "densenet": lambda: (models.DenseNet(16, (3, 4, 3), 32, num_classes=10), images()),
    "shufflenet_v2": lambda: (models.shufflenet_v2_x0_5(num_classes=10), images(64)),
    "convnext": lambda: (
        models.ConvNeXt([CNBlockConfig(48, 96, 2), CNBlockConfig(96, None, 2)], num_classes=10),
        images(),
    ),
    "vit": lambda: (models.VisionTransformer(32, 8, 2, 4, 64, 256, num_classes=10), images()),
    "unet": lambda: (UNet(), images()),
    "lstm": lambda: (TextLSTM(), (tokens(),)),
    "lstm_stacked": lambda: (TextLSTM(layers=2), (tokens(),)),
    "tabular": tabular,
    "bert": bert,
    "gpt2": gpt2,
    "bert_lora": lambda: with_lora(bert, target_modules=["query", "value"]),
    "gpt2_lora": lambda: with_lora(gpt2, target_modules=["c_attn"], fan_in_fan_out=True),
}
