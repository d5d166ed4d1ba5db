"""MI-FGSM with gradients that are smooth in time and along the body: our best blind attack on motion."""

from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from skelbbc.attacks.engine.rule import Oracle, Task
from skelbbc.attacks.mi_fgsm import MIFGSM
from skelbbc.motion import MotionDomain
from skelbbc.motion.kinematics import neighbour_means, presence, smoothed


@dataclass(frozen=True)
class SmoothFGSM(MIFGSM):
    """`MIFGSM` with DIM, and each gradient smoothed in time and along the bones. It is made for `blind_transfer`.

    Detail from frame to frame or from joint to joint fools the surrogate well, but no other network. Dong et al. (2019)
    smooth the gradients of images for a like reason. A step costs one gradient.

    `MIFGSM` describes the other settings.

    Args:
        window: The width of the Gaussian filter, as a fraction of the clip. Its standard deviation is a fifth of that.
        neighbours: The weight in each joint's gradient of the mean of its neighbours', from 0 to 1.
        partway: Gradients are taken at this fraction of the way from the clean clip to the adversarial one.

    Example:
        >>> data = skelbbc.open_data("synthetic")
        >>> surrogate, target = (nn.Sequential(nn.Flatten(), nn.Linear(60 * 25 * 3, 13)) for _ in range(2))
        >>> attack, clips = SmoothFGSM(data.domain, eps="20mm"), data.split("test").limit(4)
        >>> skelbbc.attacks.blind_transfer(attack, target, clips, surrogate=surrogate).queries
        tensor([20, 20, 20, 20])
    """

    name = "smooth-fgsm"
    shares = *MIFGSM.shares, "window", "neighbours", "partway"

    domain: MotionDomain
    _: KW_ONLY
    stride: float = 1.0
    dim: bool = True
    dim_chance: float = 1.0
    window: float = 0.15
    neighbours: float = 0.5
    partway: float = 0.6

    def gradient(self, model: Oracle, task: Task, at: Tensor) -> Tensor:
        gradient = super().gradient(model, task, task.clean.lerp(at, self.partway))
        slow = smoothed(gradient, presence(task.clean), max(1, round(self.window * at.shape[2])))
        return slow.lerp(neighbour_means(slow, self.domain.skeleton), self.neighbours)
