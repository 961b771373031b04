import pytest
from accelerate.commands.config.config_args import load_config_from_file

from draftsmith import DraftsmithError, Recipe
from draftsmith.pipeline.planning.plan import check_serving
from draftsmith.train.recipe_file import BUNDLED, parse_assignment


@pytest.mark.parametrize("name", [path.stem for path in sorted(BUNDLED.glob("*.yaml"))])
def test_every_bundled_recipe_is_valid_and_found_by_name(name):
    assert Recipe.load(name) == Recipe.load(BUNDLED / f"{name}.yaml")


@pytest.mark.parametrize("recipe", [None, "quickstart", *(path.stem for path in BUNDLED.glob("*8b*gpu.yaml"))])
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_both_engines_can_serve_the_default_and_the_8b_recipes(recipe, engine, target):
    assert check_serving(Recipe.load(recipe, {"target": "x", "engine": engine}), target).startswith(
        ("vLLM and SGLang can", "vLLM, SGLang and llama.cpp can")
    )


def test_every_accelerate_config_is_valid():
    configs = {path.stem: load_config_from_file(str(path)) for path in BUNDLED.glob("accelerate/*.yaml")}
    found = {name: (config.distributed_type.value, config.num_machines) for name, config in configs.items()}
    assert found == {"ddp": ("MULTI_GPU", 1), "fsdp2": ("FSDP", 1), "two-nodes": ("MULTI_GPU", 2)}


def test_overrides_win_and_keep_their_types():
    assignments = [
        "train.learning_rate=1e-3",
        "minutes=null",
        "chat.system_prompt=Rule: be brief # now",
        "data.sources=[a, b]",
    ]
    recipe = Recipe.load("quickstart", dict(map(parse_assignment, assignments)))
    assert (recipe.train.learning_rate, recipe.minutes, recipe.data.max_new_tokens) == (0.001, None, 128)
    assert recipe.chat.system_prompt == "Rule: be brief # now"
    assert [source.path for source in recipe.data.sources] == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("target: x\ntrain: {learning_rat: 1}", "train: unknown key 'learning_rat'. Did you mean 'learning_rate'"),
        ("target: x\nepochs: 2", "Did you mean 'train.epochs'"),
        ("targte: x", "Did you mean 'target'"),
        ("target: x\nmethod: medusa\ndrafter: {num_head: 2}", "Did you mean 'num_heads'"),
        ("target: x\nminutes: -1", "minutes: .*greater than 0"),
        ("target: x\nmethod: medussa", "The methods are: .*medusa"),
        ("target: x\ntrain: {on_policy: 0.5}", "write on its own"),
        ("minutes: 3", "--target"),
        ("target: x\ntarget: y", "line 2.*given twice"),
        ("target: x\n\tminutes: 1", "line 2"),
        ("- target", "not a recipe"),
    ],
)
def test_a_wrong_recipe_is_refused_with_the_remedy(text, message, tmp_path):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(DraftsmithError, match=message):
        Recipe.load(tmp_path / "recipe.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_loads(encoding, tmp_path):
    (tmp_path / "recipe.yaml").write_bytes("target: é\r\ntrain:\r\n".encode(encoding))
    assert Recipe.load(tmp_path / "recipe.yaml") == Recipe(target="é")
