"""The files that the manual's commands name, and the variables that its examples take as given. All are synthetic."""

import itertools
import runpy
import shutil
from pathlib import Path

import numpy as np
import scipy.io
import torch
from PIL import Image

from helpers import estimator_files, image_files, pyskl_files
from helpers.commands import call
from helpers.fall_detector import DETECTOR, recording
from helpers.motion_files import ID, actor, wide_table, write, write_ntu
from helpers.named_set_files import kinect_actor, write_ucla
from skelbbc import classifiers
from skelbbc.datasets import open_data
from skelbbc.motion import SKELETONS

NTU = SKELETONS["ntu"]
TAKES = list(itertools.product({"fall": 0.5, "walk": 0.05}.items(), range(1, 9)))


def run(line):
    call(*line.split())


def clips(folder="clips"):
    for (label, swing), n in TAKES:
        write(Path(f"{folder}/{label}/{n}.npy"), actor(12, n, swing))


def mocap():
    for (label, swing), n in TAKES:
        write(Path(f"mocap/{label}_s{n}_1.csv"), wide_table(100 * actor(12, n, swing), NTU.joints))


def _poses(seed):
    """The last 90 frames of a recording: 45 of walking, and 45 of falling."""
    joints = SKELETONS["mediapipe-33"].joints
    header = ["frame", *(f"{joint}_{channel}" for joint in joints for channel in ("x", "y", "visibility"))]
    rows = [header, *([t, *pose.ravel()] for t, pose in enumerate(recording(seed)[-90:]))]
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def poses():
    manifest = "file,label,subject,start,end\n"
    for n in range(5):
        write(Path(f"poses/{n}.csv"), _poses(n))
        manifest += f"{n}.csv,no fall,p{n},0,45\n{n}.csv,fall,p{n},45,90\n"
    write(Path("poses/manifest.csv"), manifest)
    write(Path("tonight.csv"), _poses(5))


def detector():
    torch.save(runpy.run_path(write(Path("detector.py"), DETECTOR))["FallNet"]().state_dict(), "detector.pt")


def estimator_output():
    for (label, swing), n in TAKES:
        joints = estimator_files.filmed(estimator_files.walker("coco-17", speed=swing / 10, seed=n))
        write(Path(f"keypoints/{label}/{n}.npy"), joints[..., [1, 0, 2]] / [720, 1280, 1])
    frames = [[pose] for pose in estimator_files.filmed(estimator_files.walker("openpose-25"))]
    estimator_files.write_all(Path(), estimator_files.openpose(frames, "monday"))


def ntu(folder="nturgbd_skeletons"):
    """Subjects 1 and 2 train, and 3 tests."""
    for action, subject, setup in itertools.product((1, 2), (1, 2, 3), (1, 2)):
        track = ID, 0, actor(14, subject + 10 * setup, swing=0.2 * action)
        write_ntu(Path(folder), track, action=action, subject=subject, setup=setup)


def prepared_ntu():
    ntu()
    for name in ("ntu60", "ntu120"):
        call("data", "prepare", name, "nturgbd_skeletons", "--frames", 20)


def utd_mhad():
    Path("utd").mkdir()
    for action, subject, take in itertools.product((5, 6), (1, 3, 8), (1, 2, 3)):
        joints = kinect_actor(seed=10 * subject + take, swing=action - 4.9)
        joints = joints[:, [SKELETONS["kinect-v1"].joints.index(name) for name in SKELETONS["utd-mhad"].joints]]
        scipy.io.savemat(f"utd/a{action}_s{subject}_t{take}_skeleton.mat", {"d_skel": joints.transpose(1, 2, 0)})
    call("data", "prepare", "utd-mhad", "utd", "--frames", 12)


def nw_ucla():
    for action, subject, view in itertools.product((1, 2), (1, 2, 3, 4), (1, 2, 3)):
        write_ucla(Path("ucla"), action, subject, view=view)
    call("data", "prepare", "nw-ucla", "ucla", "--frames", 12)


def checkpoints():
    ntu("nturgbd")
    torch.save(classifiers.create("msg3d", NTU, 60, size="tiny").state_dict(), "ntu60-xsub-bone.pt")
    torch.save(pyskl_files.checkpoint(SKELETONS["coco-17"], 2)[1], "j.pth")
    people = [estimator_files.filmed(estimator_files.walker("coco-17", seed=n))[None] for n in range(12)]
    points, scores = [each[..., :2] for each in people], [each[..., 2] for each in people]
    pyskl_files.write_annotations(Path("ntu60_hrnet.pkl"), points, scores, img_shape=(480, 640))
    for gesture, n in itertools.product(("palm", "fist"), range(4)):
        hand = estimator_files.hand(10)[..., :2] * [1, -1 - (gesture == "palm")] + [0.7, 0.4]
        write(Path(f"hands/{gesture}/{n}.npy"), hand + np.random.default_rng(n).normal(0, 0.003, hand.shape))


def two_runs():
    for name in "ab":
        shutil.copytree(next(Path("runs").glob("2*")), f"runs/{name}")


def attacked_run():
    """On clips in UTD-MHAD's layout, with two raw recordings beside it."""
    utd_mhad()
    run("train --data utd-mhad --size tiny --epochs 30 --iterations 1 --heads 2 --run runs/first")
    run("attack smart --set rate=2 --set max_step=1 --steps 50")
    run("data export utd-mhad --format bvh --limit 1 --out bvh")
    next(Path("bvh").glob("*.bvh")).rename("walk.bvh")
    write(Path("fall.csv"), wide_table(open_data("utd-mhad")[0][0][0].numpy() + 1, SKELETONS["utd-mhad"].joints))


def attacked_image_run():
    pictures()
    run("train --data mine.npz --classifier resnet20 --size tiny --epochs 3 --iterations 0 --run images")
    run("attack pgd --eps 1 --steps 10 --run images")
    Path("images").rename("runs/images")


def pictures():
    images = image_files.pictures(24, 16, 16)
    np.savez("mine.npz", x=images, y=np.arange(24) % 2)
    for n, image in enumerate(images):
        write(Path(f"photos/{('cat', 'dog')[n % 2]}/{n}.png"), image_files.encoded(Image.fromarray(image)))
    write(Path("photo.jpg"), image_files.encoded(Image.fromarray(images[0]), "JPEG"))
    write(Path("stl10_binary.tar.gz"), image_files.tar_gz("stl10_binary", image_files.published("stl10")[0]))


def motion_batches():
    clean = torch.tensor(actor(12)).float()[None, None]
    return {"clean": clean, "moved": clean + 0.01 * torch.randn_like(clean), "skeleton": NTU}


def motion_arrays():
    return {"clean": actor(12)[None], "moved": actor(12, seed=1)[None], "skeleton": NTU, "np": np, "Path": Path}


def image_arrays():
    clean = np.random.default_rng(0).uniform(0.1, 0.9, (3, 8, 8))
    return {"clean": clean, "moved": clean + 0.03}
