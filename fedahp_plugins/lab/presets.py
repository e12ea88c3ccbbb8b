"""FedAHP's experiments at their full settings, as arguments to `fedahp compare`."""

_MNIST = "mnist --seeds 0,1,2,3,4"
_CIFAR = f"{_MNIST} --model resnet18 --data"
_TABLE = (
    "--methods fedavg,fedlp,lotteryfl,fedlth,fedahp-paper,fedahp --vary partition=iid,dirichlet"
)
_SWEEP = f"{_MNIST} --methods fedahp-paper --vary"

PRESETS = {
    "table-mnist": f"{_MNIST} {_TABLE}",
    "table-cifar10": f"{_CIFAR} cifar10 {_TABLE}",
    "table-cifar100": f"{_CIFAR} cifar100 {_TABLE}",
    "ablation": f"{_MNIST} --methods fedavg,fedahp-s,fedahp-u,fedahp-fixed,fedahp-paper",
    "heterogeneity": f"{_MNIST} --methods fedavg,fedahp-paper --vary concentration=0.1,0.5",
    "two-class": f"{_MNIST} --methods fedavg,fedahp-paper --partition two-class",
    "client-counts": f"{_SWEEP} cohort=10,30,50,100",
    "rho-max": f"{_SWEEP} rho-max=0.2,0.3,0.4,0.5,0.6",
    "rho-total": f"{_SWEEP} rho-total=0.4,0.5,0.6,0.7,0.8",
    "alpha": f"{_SWEEP} alpha=0,0.25,0.5,0.75,1",
    "r-stab": f"{_SWEEP} r-stab=0.001,0.002,0.003,0.005",
    "patience": f"{_SWEEP} patience=3,5,7,10",
}
