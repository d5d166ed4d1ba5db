"""Maps the checkout's folders to packages. All other metadata is in pyproject.toml."""

from setuptools import find_packages, setup

# These lie at the top of the checkout, but install inside skelbbc: a bare `datasets` would hide Hugging Face's.
NESTED = ["attacks", "classifiers", "datasets", "viz"]

nested = find_packages(include=[pattern for name in NESTED for pattern in (name, f"{name}.*")])

setup(
    packages=find_packages(include=["skelbbc", "skelbbc.*"]) + [f"skelbbc.{name}" for name in nested],
    package_dir={"skelbbc": "skelbbc"} | {f"skelbbc.{name}": name for name in NESTED},
    package_data={
        "skelbbc": ["py.typed"],
        "skelbbc.classifiers.folded": ["kernels.cpp"],
        "skelbbc.runs.experiments.reproduce": ["published.toml"],
        "skelbbc.viz.report": ["assets/*"],
    },
)
