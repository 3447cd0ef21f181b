"""The manual's code blocks run, its links resolve, and its references match the package."""

import doctest
import inspect
import multiprocessing
import os
import re
import runpy
import shlex
import subprocess
import sys
import types
from pathlib import Path

import pytest
import servers
import torch
import yaml
from cliplib import write_examples
from shardlib import image_fields, jpeg, make_shards
from torch.utils.data import DataLoader, IterableDataset
from torchvision import transforms as T

import fastshard
from fastshard.cli.main import main

ROOT = Path(__file__).parent.parent
reference = types.SimpleNamespace(**runpy.run_path(str(ROOT / "docs/reference.py")))
PAGES = {
    str(path.relative_to(ROOT)): path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
BLOCK = re.compile(r"^(?:<!-- (not run|save as): (.+) -->\n)?```(.*)\n((?s:.*?))^```$", re.MULTILINE)
HOMES = "README.md", "docs/index.md"  # the second shows the first on the site
SHARDS = "train-{000..007}.tar"


def blocks(page):
    """The language, or the file's name, and the source of each block to use. It keeps its line numbers."""
    text = PAGES[page]
    found = [match for match in BLOCK.finditer(text) if match[1] != "not run" and match[3] in ("python", "sh")]
    return [(match[2] or match[3], "\n" * text.count("\n", 0, match.start(4)) + match[4]) for match in found]


def given(page):
    """The names that a page leaves to its reader."""
    samples = fastshard.WebDataset(SHARDS, shardshuffle=True)
    captions = samples.decode().to_tuple("cls", "__key__")
    return {
        **{"fastshard": fastshard, "T": T, "yaml": yaml, "Box": types.SimpleNamespace},
        **{"shards": SHARDS, "dataset": samples, "photos": captions, "drawings": captions, "pad": list},
        **dict.fromkeys(["web_documents", "code_documents"], samples.shuffle(9).map(lambda sample: [1, 2, 3])),
        **{"augment": T.ToTensor(), "mean": [0.5] * 3, "std": [0.25] * 3},
        **(given_trainers(samples) if page == "docs/trainers.md" else {}),
    }


def given_trainers(samples):
    import accelerate
    import lightning
    import transformers

    from fastshard.integrations.transformers import Trainer

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def forward(self, cls, **_):
            return {"loss": (self.weight * cls).mean()}

        def training_step(self, batch):
            return self(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    def trainer(epochs):
        return lightning.Trainer(accelerator="cpu", max_epochs=epochs, logger=False, enable_checkpointing=False)

    def arguments(epochs):
        return transformers.TrainingArguments("run", num_train_epochs=epochs, use_cpu=True, report_to=[])

    dataset, model = samples.map(lambda sample: {"cls": int(sample["cls"])}), Model()
    if not os.path.exists("last.ckpt"):  # the page resumes from a first epoch
        (first := trainer(1)).fit(Model(), fastshard.DataLoader(dataset, batch_size=64))
        first.save_checkpoint("last.ckpt")
        Trainer(Model(), arguments(1), train_dataset=dataset).train()
    return {
        **{"dataset": dataset, "module": model, "model": model, "optimizer": model.configure_optimizers()},
        **{"trainer": trainer(2), "args": arguments(2), "accelerator": accelerate.Accelerator(cpu=True)},
    }


def run_python(source, page):
    before = given(page)
    exec(compile(source, ROOT / page, "exec"), names := dict(before))
    # Datasets are lazy, so a mistake in one shows only when it is read.
    for name, value in names.items():
        if value is not before.get(name) and isinstance(value, IterableDataset | DataLoader):
            next(iter(value))


def run_ranks(count, command):
    """As torchrun would, but forked, to import torch only once."""

    def run_rank(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(count), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        sys.argv = command
        runpy.run_path(command[0], run_name="__main__")

    port = servers.free_port()
    ranks = [multiprocessing.get_context("fork").Process(target=run_rank, args=(rank,)) for rank in range(count)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(30)
        rank.kill()
    assert [rank.exitcode for rank in ranks] == [0] * count


def run_shell(source, page):
    for line in filter(None, source.replace("\\\n", "").splitlines()):
        words = shlex.split(line, comments=True)
        if words[:1] == ["fastshard"] and not {"|", ">", "&&"} & set(words):  # here, to import torch only once
            hurry = ["--seconds", "0.5", "--workers", "1"] if words[1] == "bench" else []
            assert main([*words[1:], *hurry]) == 0, f"{page}: {line}"
        elif words[:2] == ["torchrun", "--nproc-per-node"]:
            run_ranks(int(words[2]), words[3:])
        else:
            subprocess.run(["bash", "-o", "pipefail", "-c", line], check=True)


def run_page(page):
    torch.set_num_threads(1)  # a forked child cannot use its parent's OpenMP threads
    for kind, source in blocks(page):
        if run := {"python": run_python, "sh": run_shell}.get(kind):
            run(source, page)
        else:
            Path(kind).write_text(source)


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """A current folder with the files that the manual names."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for number, path in enumerate(make_shards(tmp_path, [8] * 8, image_fields)):
        os.rename(path, f"train-{number:03d}.tar")
    photos = [Path("photos", label, f"{number}.jpg") for label in ("cat", "dog") for number in range(2)]
    for number, path in enumerate([*photos, Path("cat.jpg")]):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(jpeg(number))
    Path("labels.csv").write_text("file,label\n" + "".join(f"{path},{path.parent.name}\n" for path in photos))
    write_examples()


@pytest.fixture
def bucket(workplace, s3, tmp_path, monkeypatch):
    """Makes s3://bucket, with and without the manual's profile, a copy of the shards on the local server."""
    login = f"aws_access_key_id = {s3.options['key']}\naws_secret_access_key = {s3.options['secret']}\n"
    (tmp_path / "aws").write_text(f"[default]\n{login}[profile training]\n{login}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.options["endpoint_url"])
    s3.fs.makedirs("bucket", exist_ok=True)
    s3.fs.pipe({f"bucket/{path.name}": path.read_bytes() for path in tmp_path.glob("train-*.tar")})


def in_a_fork(function, *args):
    """A fork shares our imports, and takes with it what it changes, such as the meaning of `import webdataset`."""
    child = multiprocessing.get_context("fork").Process(target=function, args=args)
    child.start()
    child.join(100)
    child.kill()
    assert child.exitcode == 0, "see the captured stderr"


def test_the_tutorial_resumes_to_the_loss_of_an_unbroken_run(workplace, capfd):
    def follow():
        run_page("docs/tutorial.md")
        os.remove("checkpoint.pt")
        run_ranks(2, ["train.py", "20"])

    in_a_fork(follow)
    resumed, unbroken = re.findall(r"step 20: loss ([\d.]+)", capfd.readouterr().out)
    assert resumed == unbroken and float(resumed) > 0


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page) and page != "docs/tutorial.md"])
def test_code_blocks_run(page, workplace, request):
    code = "".join(source for _, source in blocks(page))
    assert set(re.findall(r"\w+://[\w.-]*", code)) <= {"s3://bucket"}, "a block would contact another host"
    assert not re.search(r"\bpip |\./dev |-m benchmarks", code), "put <!-- not run: the reason --> before that block"
    if page == "docs/trainers.md" and sys.version_info < (3, 11):
        pytest.skip("accelerate and transformers need Python 3.11")
    if "s3://" in code:
        request.getfixturevalue("bucket")
    in_a_fork(run_page, page)


def anchors(path):
    headings = re.findall(r"^#+ (.+)", BLOCK.sub("", path.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    broken = []
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", PAGES[page])):
        target = (ROOT / page).parent / name if name else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{name}#{anchor}")
    assert not broken


def first_column(text):
    """The code in the first cells of the tables."""
    return re.findall(r"`([^`]+)`", "".join(re.findall(r"^\| (.+?) \|", text, re.MULTILINE)))


def test_the_readme_lists_every_page():
    assert {*re.findall(r"^\| \[.+\]\((.+?)\)", PAGES["README.md"], re.MULTILINE), *HOMES} >= set(PAGES)


def callables():
    """Each public callable, by its name in the reference."""
    for name, value in reference.public().items():
        if name not in reference.VALUES:
            yield name, value
        for member in reference.MEMBERS.get(name, "").split():
            if inspect.isfunction(method := getattr(value, member)):
                yield f"{name}.{member}", method


CALLABLES = dict(callables())


def arguments(function):
    if inspect.isclass(function) and not inspect.isfunction(function.__init__):
        return []
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    parameters = inspect.signature(function).parameters.values()
    return [stars.get(one.kind, "") + one.name for one in parameters if one.name != "self"]


def documented(function):
    section = inspect.cleandoc(function.__doc__).partition("\nArgs:\n")[2].partition("\n\n")[0]
    return re.findall(r"^    (\*{0,2}\w+): \S", section, re.MULTILINE)


def test_every_public_callable_documents_each_of_its_arguments():
    wrong = {}
    for name, function in CALLABLES.items():
        assert function.__doc__, name
        actual, described = arguments(function), documented(function)
        if name.startswith("FluidInterface.") and not described and actual:  # it leaves them to its stage
            stage = documented(getattr(fastshard, name.partition(".")[2]))
            described = [argument for argument in actual if argument in stage or argument[0] == "*"]
        if described != actual and function not in reference.RETURNED:
            wrong[name] = sorted(set(actual) ^ set(described)) or "in another order"
    assert not wrong, "list these under 'Args:', in the order of the signature"


def test_the_docstrings_examples_run(workplace):
    runner = doctest.DocTestRunner(verbose=False)
    for name, function in CALLABLES.items():
        names = {**vars(sys.modules[function.__module__]), "fastshard": fastshard}
        runner.run(doctest.DocTestParser().get_doctest(function.__doc__, names, name, None, None))
    assert runner.tries and not runner.failures


def test_the_readmes_chart_shows_the_figures_of_the_performance_page(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import recipe_chart

    drawn = recipe_chart.draw(PAGES["docs/performance.md"])
    assert (ROOT / "docs/recipes.svg").read_text() == drawn, "run python -m benchmarks.recipe_chart"


def test_the_saved_state_has_the_documented_keys(shards):
    documented = first_column(PAGES["docs/formats.md"].partition("## Saved state")[2])
    assert sorted(documented) == sorted(fastshard.DataLoader(fastshard.WebDataset(shards)).state_dict())


def test_the_architecture_names_every_package():
    packages = {f"{path.parent.name}/" for path in ROOT.glob("fastshard/*/__init__.py")}
    assert set(re.findall(r"^\| `(\w+/)`", PAGES["docs/architecture.md"], re.MULTILINE)) == packages
