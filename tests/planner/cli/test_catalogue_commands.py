import pytest

from meshplan.models.catalogue import builtin_gpus, builtin_models, load_gpu


def test_model_gives_the_published_count_and_the_closed_form_flops(cli):
    summary = cli("model", "gpt2", "--seq-len", "1,024", "--json").json
    assert summary["total_params"] == summary["active_params"] == 124_439_808
    layers, hidden, vocabulary = 12, 768, 50257
    flops = layers * (24 * hidden**2 + 2 * hidden * 1024) + 2 * hidden * vocabulary
    assert summary["forward_flops_per_token"] == pytest.approx(flops)
    assert "124,439,808" in cli("model", "gpt2").out


@pytest.mark.parametrize(("args", "named"), [(["gpt-3"], "gpt"), (["gpt2", "--seq-len", "0"], "seq_len")])
def test_model_names_bad_input(cli, args, named):
    outcome = cli("model", *args)
    assert (outcome.code, outcome.out) == (2, "")
    assert named in outcome.err


def test_every_model_is_described_within_80_columns(cli):
    for model in builtin_models():
        assert max(map(len, cli("model", model.name).out.splitlines())) <= 80


@pytest.mark.parametrize(("command", "catalogue"), [("models", builtin_models), ("gpus", builtin_gpus)])
def test_a_catalogue_is_listed_whole_within_80_columns(cli, command, catalogue):
    names = [entry.name for entry in catalogue()]
    lines = cli(command).out.splitlines()
    assert [line.split()[0] for line in lines[2:]] == names
    assert max(map(len, lines)) <= 80
    assert [entry["name"] for entry in cli(command, "--json").json] == names


def test_the_gpu_list_shows_which_have_fp4(cli):
    heading, _, *rows = cli("gpus").out.splitlines()
    fp4 = {row.split()[0]: row.split()[heading.split().index("fp4")] for row in rows}
    assert (fp4["H100_80G_SXM"], fp4["B200_180G_SXM"]) == ("-", "9,000")


def test_a_listed_gpu_can_be_pasted_into_a_job(cli):
    assert [load_gpu(entry) for entry in cli("gpus", "--json").json] == list(builtin_gpus())
