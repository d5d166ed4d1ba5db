import re
from pathlib import Path

from skelbbc.core.settings import setting_types
from skelbbc.defenses import BBCSettings

DOCS = Path(__file__).resolve().parents[1] / "docs"


def test_the_python_page_runs_and_its_attacks_work():
    names = {"__name__": __name__}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (DOCS / "python.md").read_text("utf-8"), re.DOTALL)), names)

    for result in (names["result"], names["signed"]):
        assert result.robust.sum() < result.correct.sum()


def test_the_bbc_page_gives_every_setting_with_each_recipes_value():
    documented = {"paper": {}, "authors": {}}
    for names, *columns in re.findall(r"^\| (`.*?`) \| (.*?) \| (.*?) \|", (DOCS / "bbc.md").read_text("utf-8"), re.M):
        names = names.replace("`", "").split(", ")
        names = [names[0].split("_")[0] + name if name.startswith("_") else name for name in names]
        for values, column in zip(documented.values(), columns, strict=True):
            values.update(zip(names, column.replace("`", "").split(", "), strict=True))

    for recipe, values in documented.items():
        assert set(values) == set(setting_types(BBCSettings))
        assert BBCSettings.recipe(recipe, **values) == BBCSettings.recipe(recipe, iterations=50)
