"""The rows of the robustness benchmark, and how each dataset's are trained and measured."""

from robustness_row import NO_DEFENSE, Job, Protocol

PROTOCOLS = {
    each.data: each
    for each in (
        Protocol("utd-mhad", frames=60, size="small", defenses={"trades": {"epochs": "80"}}),
        Protocol("nw-ucla", frames=30, size="small", victim={"epochs": "80"}, defenses={"trades": {"epochs": "60"}}),
        Protocol("msrc-12", frames=30, size="tiny", limit=600, victim={"epochs": "20"}),
    )
}
BACKBONE, OTHER_BACKBONES = "stgcn", ("sgn", "ctrgcn", "msg3d")
DEFENSES = NO_DEFENSE, "bbc", "trades", "purifier", "certified-guard"
SEEDS = 0, 1, 2


def whole_benchmark() -> list[Job]:
    cells = [(protocol, BACKBONE, seed) for seed in SEEDS for protocol in PROTOCOLS.values()]
    cells += [(PROTOCOLS["utd-mhad"], backbone, SEEDS[0]) for backbone in OTHER_BACKBONES]
    return [Job(protocol, backbone, defense, seed) for protocol, backbone, seed in cells for defense in DEFENSES]
