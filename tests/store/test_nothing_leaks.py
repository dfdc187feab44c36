"""A run folder holds no secret and no sample, and its code runs only if it is trusted."""

import dataclasses
import importlib
import io
import linecache
import secrets
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import ray_ddp
import ray_ddp.evaluate
import ray_ddp.runs
import ray_ddp.train
from ray_ddp import InputError
from tests import runs
from tests.store import small
from tests.store.small import fit

X = torch.randn(40, 4, generator=torch.Generator().manual_seed(1))
Y = X[:, :3].argmax(1)


def files_with(content):
    content = content.encode() if isinstance(content, str) else content
    return [path for path, held in runs.contents("").items() if content in held]


def notebook(source, **variables):
    """Returns the recipe that a cell makes, whose functions are pickled by value."""
    space = {"__name__": "notebook", "torch": torch, "nn": nn, "np": np, "small": small}
    source, cell = f"import os, ray_ddp\n{source}", f"<cell {secrets.token_hex(4)}>"
    linecache.cache[cell] = len(source), None, source.splitlines(keepends=True), cell  # as IPython
    exec(compile(source, cell, "exec"), space := space | variables)
    return dataclasses.replace(space["recipe"], epochs=1, batch_size=8)


@pytest.fixture
def elsewhere(monkeypatch, tmp_path):
    """Calling it makes this process another user, with a home and a cache of their own."""

    def move():
        monkeypatch.setenv("HOME", str(tmp_path / "other"))
        monkeypatch.setenv("RAY_DDP_CACHE", str(tmp_path / "other/cache"))

    return move


USES_THE_ENVIRONMENT = """
T, HEADERS = os.environ["HF_TOKEN"], {"x": "Bearer " + os.environ["HF_TOKEN"]}
HEADERS["y"] = "Basic " + typed
PLACE, EVERYTHING = os.environ["WAREHOUSE"], os.environ
def model(info, api_key, password=typed):
    assert T and HEADERS and PLACE and EVERYTHING and api_key and password
    return nn.Linear(4, 3)
class Careless(ray_ddp.Callback):
    def on_end(self, run):
        run.log_text("note", T)
recipe = ray_ddp.Recipe(small.recipe.data, model, callbacks=[Careless()], options={"api_key": ""})
"""


def test_no_secret_is_stored_or_shown_and_a_rotated_one_is_the_same_run(monkeypatch, capsys):
    monkeypatch.setenv("WAREHOUSE", place := secrets.token_hex(8))
    words = [place]
    for steps in (2, None, None):
        words += (new := [secrets.token_hex(8) for _ in range(4)])
        monkeypatch.setenv("HF_TOKEN", new[0])
        recipe = notebook(USES_THE_ENVIRONMENT, typed=new[1])
        fit(recipe=recipe, api_key=new[2], data=f"mysql://me:{new[3]}@db", max_steps=steps)
    fit("other", recipe, api_key="x")
    ray_ddp.runs.main([])
    output = "".join(capsys.readouterr())
    assert "Already finished" in output and "has changed" not in output
    assert [word for word in words if files_with(word) or word in output] == []

    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.delenv("WAREHOUSE")
    torch.testing.assert_close(
        ray_ddp.load_model("runs/run", "last").state_dict(), runs.weights("run")
    )
    with pytest.raises(InputError, match="Give it again as --data"):
        ray_ddp.evaluate.main(["runs/run"])


HAS_SECRETS_IN_ALL_PLACES = """
import dataclasses
@dataclasses.dataclass
class Settings:
    url: str = os.environ["DATABASE_URL"]
    customer: str = os.environ["CUSTOMER"]
AUTH, SECRET_KEY, COPY = ("me", words[0]), words[1].encode(), dict(os.environ)
def model(info):
    assert Settings and AUTH and SECRET_KEY and COPY and dict(password="x%s")
    return nn.Linear(4, 3)
recipe = ray_ddp.Recipe(small.recipe.data, model)
"""


def test_literals_containers_and_copies_of_the_environment_hide_their_secrets(monkeypatch):
    monkeypatch.setenv("CUSTOMER", customer := secrets.token_hex(8))
    monkeypatch.setenv("DATABASE_URL", "postgresql://me:made-up-1@db/x")
    monkeypatch.setenv("PIN", "zq4711")
    for _ in range(2):
        words = [secrets.token_hex(8) for _ in range(3)]
        fit(recipe=notebook(HAS_SECRETS_IN_ALL_PLACES % words[2], words=words))
        assert not any(map(files_with, [*words, customer, "made-up-1", "zq4711"]))
    torch.testing.assert_close(
        ray_ddp.load_model("runs/run", "last").state_dict(), runs.weights("run")
    )


def test_a_word_that_may_be_no_secret_is_kept_or_refused_and_never_replaced():
    source = """
SIZES, lang_token, TOPICS = {"eng_Latn": 5, "account": 7}, "eng_Latn", {"password": "account"}
model = lambda _: nn.Linear(4, SIZES.get(%s, 3))
recipe = ray_ddp.Recipe(small.recipe.data, model)
"""
    fit(recipe=notebook(source % "lang_token"))
    assert ray_ddp.load_model("runs/run").out_features == 5
    fit("other", notebook(source % 'TOPICS["pass" + "word"]'))
    with pytest.raises(InputError, match=r"name of a secret.*--recipe"):
        ray_ddp.load_model("runs/other")


def test_a_value_from_the_environment_is_read_again_and_must_be_the_same(monkeypatch):
    source = """
KIND = os.environ["KIND"]
model = lambda _: nn.Sequential(nn.Linear(4, 3), getattr(nn, f"{KIND}")())
recipe = ray_ddp.Recipe(small.recipe.data, model)
"""
    monkeypatch.setenv("KIND", "LeakyReLU")
    fit(recipe=notebook(source))
    assert type(ray_ddp.load_model("runs/run")[1]) is nn.LeakyReLU
    monkeypatch.setenv("KIND", "Softsign")
    with pytest.raises(InputError, match=r"took a value from \$KIND"):
        ray_ddp.load_model("runs/run")


def test_a_failure_and_its_resume_command_hide_the_secret(capsys):
    Path("mine.py").write_text(
        "import dataclasses\nfrom tests.store import small\n"
        "def fail(run): raise ValueError(KEPT[0])\n"
        "def data(path, hf_token): KEPT.append(hf_token); return small.recipe.data(path)\n"
        "KEPT, more = [], dict(callbacks=[small.At(5, fail)], options={'hf_token': ''})\n"
        "recipe = dataclasses.replace(small.recipe, data=data, **more)"
    )
    word, flags = (
        secrets.token_hex(8),
        ["--recipe", "mine.py", "--launcher", "inline", "--hf-token"],
    )
    with pytest.raises(ray_ddp.TrainingError, match=r"(?s)ValueError: \*\*\*.*'\*\*\*'") as caught:
        ray_ddp.train.main([*flags, word])
    assert word not in f"{caught.value}{capsys.readouterr()}" and not files_with(word)
    with pytest.raises(InputError, match=r"--hf-token has \*\*\* in the place of a secret"):
        ray_ddp.train.main([*flags, "***"])


HOLDS_ITS_DATA = """
train, first = torch.utils.data.TensorDataset(X[:32].clone(), Y[:32].clone()), X[0, :2]
class Net(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs @ MIX) * len(first)
class Look(ray_ddp.Callback):
    def on_end(self, run):
        assert texts
recipe = ray_ddp.Recipe(lambda _: (train, train), lambda _: Net(X.shape[1], %s), callbacks=[Look()])
"""


@pytest.mark.parametrize("classes", ["3", "int(Y.max()) + 1"])
def test_samples_stay_with_the_user_and_constants_go_with_the_run(classes, elsewhere, capsys):
    texts, mix = [secrets.token_hex(8) for _ in range(9)], torch.randn(4, 4)
    fit(recipe=notebook(HOLDS_ITS_DATA % classes, X=X, Y=Y, MIX=mix, texts=texts))
    for row in (X[5].numpy().tobytes(), X[39].numpy().tobytes(), Y[:8].numpy().tobytes(), texts[3]):
        assert not files_with(row)
    expected = 2 * nn.functional.linear(X @ mix, **runs.weights("run"))
    torch.testing.assert_close(ray_ddp.load_model("runs/run")(X), expected)
    ray_ddp.evaluate.main(["runs/run"])
    assert "32 samples" in capsys.readouterr().out

    elsewhere()
    with pytest.raises(InputError, match=r"held its data in memory.*--recipe"):
        ray_ddp.evaluate.main(["runs/run", "--trust-code"])
    if classes == "3":
        torch.testing.assert_close(ray_ddp.load_model("runs/run", trust_code=True)(X), expected)


@pytest.mark.parametrize(
    "fields",
    [
        "lambda _: nn.Linear(few.shape[1], 3)",
        "lambda _: nn.Linear(len(many.mean(0)), 3)",
        "lambda _: nn.Linear(4, len({text[:2] for text in texts}) + 2)",
        "lambda _: nn.Linear(len(records[0]), 3)",
        "small.recipe.model, collate=lambda rows: (few[: len(rows)], Y[: len(rows)])",
    ],
)
def test_samples_that_data_does_not_capture_are_left_out_too(fields):
    many, texts = X.repeat(3, 1), [f"the row {n} of the set" for n in range(100)]
    captured = {"few": X, "many": many, "texts": texts, "records": dict(enumerate(many.numpy()))}
    fit(recipe=notebook(f"recipe = ray_ddp.Recipe(small.recipe.data, {fields})", Y=Y, **captured))
    assert not files_with(X[5].numpy().tobytes()) and not files_with(texts[5])
    torch.testing.assert_close(
        ray_ddp.load_model("runs/run", "last").state_dict(), runs.weights("run")
    )


def test_weights_a_vocabulary_and_a_measured_constant_go_with_the_run(elsewhere):
    source = """
BASE, WORDS = nn.Linear(4, 200).state_dict(), {f"word {n}": n for n in range(200)}
def model(info):
    (first := nn.Linear(MIX.shape[0], WORDS["word 199"] + 1)).load_state_dict(BASE)
    return Net(first, nn.Linear(200, 3))
class Net(nn.Sequential):
    def forward(self, inputs):
        return super().forward(inputs @ MIX)
recipe = ray_ddp.Recipe(small.recipe.data, model)
"""
    fit(recipe=(recipe := notebook(source, MIX=torch.randn(4, 4))))
    elsewhere()
    (expected := recipe.model(None)).load_state_dict(runs.weights("run"))
    model = ray_ddp.load_model("runs/run", "last", trust_code=True)
    torch.testing.assert_close(model(X), expected(X))


def test_a_data_function_that_captures_only_constants_goes_with_the_run(elsewhere, capsys):
    source = """
MEAN, STEPS = torch.zeros(4), [nn.Identity() for _ in range(6)]
def data(path):
    torch.nn.functional, torch.nn.init, torch.utils.data, torch.optim, torch.linalg
    rows = torch.utils.data.TensorDataset(STEPS[5](torch.eye(4) - MEAN), torch.arange(4) % 3)
    return rows, torch.utils.data.Subset(rows, [0, 1, 2])
recipe = ray_ddp.Recipe(data, small.recipe.model)
"""
    fit(recipe=notebook(source))
    elsewhere()
    ray_ddp.evaluate.main(["runs/run", "--trust-code"])
    assert "3 samples" in capsys.readouterr().out


@pytest.fixture
def project(monkeypatch, tmp_path):
    files = {
        "kit/__init__.py": "",
        "kit/nets.py": "from torch import nn\nfrom . import sizes\n"
        "def model(info): return nn.Linear(4, sizes.CLASSES)",
        "kit/sizes.py": "CLASSES = 3",
        "kit/unused.py": "",
        "notify.py": "",
        "mine.py": "import dataclasses\nfrom kit.nets import model\nfrom tests.store import small\n"
        "recipe = dataclasses.replace(small.recipe, model=model)\n"
        "if __name__ == '__main__':\n    import notify",
    }
    Path("kit").mkdir()
    for name, source in files.items():
        Path(name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in [name for name in sys.modules if name.split(".")[0] in ("kit", "notify")]:
        del sys.modules[name]


@pytest.mark.parametrize("as_file", [True, False])
def test_only_the_modules_that_the_recipe_uses_are_stored(project, as_file):
    for name in ("notify", "kit.unused"):
        importlib.import_module(name)
    own = dataclasses.replace(small.recipe, model=importlib.import_module("kit.nets").model)
    fit(recipe="mine.py" if as_file else own, max_steps=1)
    stored = zipfile.ZipFile(io.BytesIO(Path("runs/run/recipe.zip").read_bytes())).namelist()
    used = {"kit/__init__.py", "kit/nets.py", "kit/sizes.py", *["mine.py"][:as_file]}
    assert {name[5:] for name in stored if name.startswith("code/")} == used


def test_a_run_opens_with_its_own_modules_and_leaves_the_callers(project):
    fit(recipe="mine.py", max_steps=1)
    Path("kit/sizes.py").write_text("CLASSES = 70")
    own = importlib.reload(sys.modules["kit.sizes"])
    assert ray_ddp.load_model("runs/run").out_features == 3
    assert importlib.import_module("kit.sizes") is own
    assert importlib.import_module("kit.nets").model(None).out_features == 70


def test_opening_a_run_leaves_the_callers_classes_alone():
    source = """
class Net(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs) * SCALE
recipe = ray_ddp.Recipe(small.recipe.data, lambda _: Net(4, 3))
"""
    fit(recipe=(recipe := notebook(source, SCALE=1)))
    recipe.model.__globals__["SCALE"] = 5
    for model, scale in (ray_ddp.load_model("runs/run"), 1), (recipe.model(None), 5):
        torch.testing.assert_close(model(X), scale * nn.Linear.forward(model, X))


def test_code_that_another_user_stored_runs_only_if_trusted(elsewhere):
    Path("theirs.py").write_text(f"open('ran', 'w').close()\n{Path(small.FILE).read_text()}")
    fit(recipe="theirs.py", max_steps=1)
    fit("built-in", "digits", max_steps=1)
    Path("ran").unlink()
    elsewhere()
    ray_ddp.load_model("runs/built-in")
    ray_ddp.load_model("runs/run", recipe=small.recipe)
    for attempt in (ray_ddp.load_run, lambda run: ray_ddp.evaluate.main([run])):
        with pytest.raises(InputError, match="--trust-code"):
            attempt("runs/run")
    assert not Path("ran").exists()
    ray_ddp.load_model("runs/run", trust_code=True)
    assert Path("ran").exists()


def test_trusting_one_version_of_the_code_trusts_no_other():
    recipe = notebook(
        "recipe = ray_ddp.Recipe(lambda _: (rows, None), small.recipe.model)",
        rows=TensorDataset(X, Y),
    )
    fit(recipe=recipe)
    for path in Path("runs/run").rglob("recipe*.zip"):
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr("code/added.py", "")
    for path in Path("runs/run").glob("checkpoints/*/manifest.json"):
        path.unlink()  # which names the code by its checksum
    with pytest.raises(InputError, match="--trust-code"):
        ray_ddp.load_model("runs/run", "last")
