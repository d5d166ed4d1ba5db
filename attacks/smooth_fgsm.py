"""MI-FGSM with gradients that are smooth in time: the best blind attack on motion that we have found."""

from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from skelbbc.attacks.engine.rule import Oracle, Task
from skelbbc.attacks.mi_fgsm import MIFGSM
from skelbbc.motion import MotionDomain
from skelbbc.motion.kinematics import presence, smoothed


@dataclass(frozen=True)
class SmoothFGSM(MIFGSM):
    """`MIFGSM` with each gradient smoothed in time. It is made for `blind_transfer`, and a step costs one gradient.

    Much of a gradient changes from frame to frame in a way that only its own network's strides and filters respond to.
    The slow part is what networks share. Dong et al. (2019) smooth the gradients of images for the same reason.

    `MIFGSM` describes the other settings.

    Args:
        window: The width of the Gaussian filter, as a fraction of the clip. Its standard deviation is a fifth of that.

    Example:
        >>> data = skelbbc.open_data("synthetic")
        >>> surrogate, target = (nn.Sequential(nn.Flatten(), nn.Linear(60 * 25 * 3, 13)) for _ in range(2))
        >>> attack, clips = SmoothFGSM(data.domain, eps="20mm"), data.split("test").limit(4)
        >>> skelbbc.attacks.blind_transfer(attack, target, clips, surrogate=surrogate).queries
        tensor([20, 20, 20, 20])
    """

    name = "smooth-fgsm"
    shares = *MIFGSM.shares, "window"

    domain: MotionDomain
    _: KW_ONLY
    window: float = 0.15

    def gradient(self, model: Oracle, task: Task, at: Tensor) -> Tensor:
        width = max(1, round(self.window * at.shape[2]))
        return smoothed(super().gradient(model, task, at), presence(task.clean), width)
