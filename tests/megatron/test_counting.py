"""Tokens and FLOPs of real Megatron jobs, under each layout and each way of attaching."""

import subprocess

import pytest

from tests.megatron.harness import wheels
from tests.megatron.training import ARGUMENTS, BATCH, ITERATIONS, RUN, SCRIPT, SEQ_LEN, TOKENS
from tests.support.programs import program
from tests.support.servers import findings

TP, PP = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
FP8 = "--bf16 --fp8-format hybrid --fp8-recipe tensorwise"
BUSY = "--bf16 --num-workers 1 --save saved --save-interval 2 --eval-iters 1 --eval-interval 2"
LAYOUTS = {
    # All three ways at once, with the straggler timer, forked workers, evaluation and checkpoints.
    "dp2": {
        "ranks": 2,
        "flags": BUSY,
        "tiny": "callback line=global",
        "env": {"MFU_AGENT_STRAGGLER": 1},
    },
    "tp2": {
        "ranks": 2,
        "flags": f"{TP} --bf16 --sequence-parallel --recompute-granularity full "
        "--recompute-method uniform --recompute-num-layers 1",
    },
    # The first stage has one layer in BF16, and the second has the head.
    "pp2": {
        "ranks": 2,
        "flags": f"{PP} {FP8} --first-last-layers-bf16 --num-layers-at-end-in-bf16 0",
        "how": (),
        "tiny": "callback",
    },
    "dp2-tp2-pp2": {"ranks": 8, "flags": f"{TP} {PP} {FP8}", "how": (), "tiny": "line=replica"},
}


def train(cluster, name):
    return cluster.train(name, **LAYOUTS[name])


def check_totals(outcome, tokens=TOKENS, steps=ITERATIONS):
    assert (outcome.run["steps"], outcome.run["tokens"]) == (steps, tokens)
    assert outcome.run["model_flops"] == pytest.approx(outcome.job.result()["flops"], rel=0.005)
    assert outcome.run["mfu"] > 0


@pytest.mark.parametrize(
    "layout", ["dp2", *(pytest.param(n, marks=pytest.mark.slow) for n in LAYOUTS if n != "dp2")]
)
def test_tokens_are_exact_and_flops_are_megatrons(cluster, layout):
    check_totals(train(cluster, layout))
    parts = train(cluster, layout).run["step_parts"]
    if layout == "dp2-tp2-pp2":  # Its made-up `dt` holds neither pass.
        assert parts is None
    else:
        assert min(parts["forward"], parts["backward"], parts["optimizer"]) > 0, parts


@pytest.mark.slow
def test_updates_that_megatron_skips_are_found(cluster):
    flags = "--fp16 --initial-loss-scale 1e30 --min-loss-scale 1e29 --train-iters 90"
    [skips] = findings(cluster.train("skips", flags).run, "skipped_updates")
    assert skips["message"].startswith("89 of 90 updates")  # The first came before the wrap.


@pytest.mark.slow
def test_the_schedule_and_each_stages_flops_reach_the_loss_breakdown(cluster):
    losses = {loss["part"]: loss["ratio"] for loss in train(cluster, "pp2").run["losses"]}
    # Multiply-adds for each token: two layers a stage, and the head on the last.
    layer, head, microbatches = 12 * 64**2 + 64 * (SEQ_LEN + 1), 64 * 128, 4
    heaviest = (2 * layer + head) / (2 * layer + head / 2)
    extra = (microbatches - 1) * (heaviest - 1)  # Against a bubble of one microbatch's time.
    assert losses["imbalance"] / losses["bubble"] == pytest.approx(extra, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("way", ["run", "line"])
def test_tokens_are_exact_and_flops_are_megatrons_on_0_19(cluster, layout, way):
    how = {"how": RUN, "tiny": ""} if way == "run" else {"how": (), "tiny": "line=replica"}
    options = {**LAYOUTS[layout], **how, "libraries": wheels.OLDER}
    options["flags"] += " --ckpt-format torch"  # Its default spawns a process with no stand-ins.
    outcome = cluster.train(f"{layout}-{way}-0.19", **options)
    check_totals(outcome)
    fp8_flops = outcome.run["precision"].get("fp8", 0) * outcome.run["model_flops"]
    assert fp8_flops == pytest.approx(outcome.gemm_flops("fp8"))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["run", "callback", "both"])
def test_megatron_bridge_is_followed(cluster, way):
    argv = [*(() if way == "callback" else RUN), SCRIPT.with_name("pretrain_bridge.py")]
    env = {"TINY": "" if way == "run" else "callback"}
    outcome = cluster.start(f"bridge-{way}", argv, ranks=2, env=env, libraries=wheels.BRIDGE)
    check_totals(outcome, tokens=4 * 8 * 32, steps=4)
    assert outcome.run["phase_seconds"]["eval"] > 0
    assert outcome.our_lines() == []


@pytest.mark.slow
def test_bridges_middle_stage_which_sees_no_tokens_counts_as_the_others(cluster):
    argv, env = [*RUN, SCRIPT.with_name("pretrain_bridge.py")], {"TINY": "finetune"}
    length = 16  # Half of what is configured.
    outcome = cluster.start("bridge-finetune", argv, ranks=3, env=env, libraries=wheels.BRIDGE)
    per_token = 6 * (3 * 12 * 64**2 + 64 * 128) + 3 * 3 * 4 * 64 * (length + 1) / 2
    assert (outcome.run["steps"], outcome.run["tokens"]) == (4, 4 * 8 * length)
    assert outcome.run["model_flops"] == 4 * 8 * length * per_token
    assert outcome.our_lines() == []


@pytest.mark.parametrize("layout", ["pp2", "dp2-tp2-pp2"])
@pytest.mark.slow
def test_the_fp8_share_is_exact_however_it_falls_across_stages(cluster, layout):
    outcome = train(cluster, layout)
    fp8_layers = 3 if layout == "pp2" else 4
    assert outcome.gemm_flops("fp8") == TOKENS * fp8_layers * 6 * 12 * 64**2
    shares = outcome.run["precision"]
    assert shares["fp8"] * outcome.run["model_flops"] == pytest.approx(outcome.gemm_flops("fp8"))
    assert shares["fp8"] + shares["bf16"] == pytest.approx(1)
    # A B200's FP8 peak is twice its BF16 peak.
    expected = outcome.run["mfu_bf16"] * (1 - shares["fp8"] / 2)
    assert outcome.run["mfu_datasheet"] == pytest.approx(expected)


@pytest.mark.slow
def test_one_line_finds_the_layout_and_says_which_scope_it_chose(cluster):
    outcome = train(cluster, "dp2-tp2-pp2")
    assert outcome.run["info"]["layout"] == "tp=2 pp=2 cp=1 ep=1 dp=2"
    (line,) = outcome.our_lines()
    assert "128 tokens a step match the batch of one Megatron replica" in line


def test_recomputation_counts_for_hfu_alone(cluster):
    run = train(cluster, "tp2").run
    layers = 4 * (6 * 12 * 64**2 + 3 * 4 * 64 * (SEQ_LEN + 1) / 2)
    again = layers / 3  # Their forward pass.
    assert run["hfu"] / run["mfu"] == pytest.approx(1 + TOKENS * again / run["model_flops"])


def test_evaluation_and_checkpoints_are_phases(cluster):
    seconds = train(cluster, "dp2").run["phase_seconds"]
    assert seconds.keys() == {"eval", "checkpoint"}
    assert min(seconds.values()) > 0


def test_losses_are_bit_identical_and_nothing_is_printed(cluster):
    watched = train(cluster, "dp2")
    alone = cluster.train("dp2-alone", BUSY, ranks=2, how=(), reports=False)
    for rank in range(2):
        losses = watched.job.result(rank)["losses"]
        assert len(set(losses)) > ITERATIONS
        assert losses == alone.job.result(rank)["losses"]
    assert watched.our_lines() == []
    assert len(watched.job.log(1).splitlines()) == len(alone.job.log(1).splitlines())
    assert watched.job.result()["argv"] == [str(SCRIPT), *f"{ARGUMENTS} {BUSY}".split()]


def restarted(cluster):
    flags = "--fp16 --initial-loss-scale 1e30"
    return cluster.train("restart", flags, tiny="restart schedule upload")


@pytest.mark.slow
def test_waiting_for_the_last_asynchronous_save_is_a_checkpoint(cluster):
    assert restarted(cluster).run["phase_seconds"]["checkpoint"] >= 2 * 0.1


@pytest.mark.slow
def test_schedules_skipped_steps_and_restarts_are_followed(cluster):
    outcome = restarted(cluster)
    result = outcome.job.result()
    assert result["skipped"] == 2 * ITERATIONS
    assert result["first_model_freed"]
    check_totals(outcome, (2 + 2 + 4) * 32 + (2 + 2 + 2) * 16, steps=2 * ITERATIONS)
    assert outcome.run["precision"] == {"fp16": 1}


@pytest.mark.parametrize("way", ["run", "line"])
@pytest.mark.slow
def test_packed_documents_count_without_their_padding(cluster, way):
    how = {"tiny": "packed"} if way == "run" else {"how": (), "tiny": "packed line=packed"}
    half = {"MFU_AGENT_ATTENTION": "half"}  # Megatron's convention, so the two agree exactly.
    outcome = cluster.train(f"packed-{way}", "--bf16", ranks=2, env=half, **how)
    assert outcome.run["tokens"] == ITERATIONS * BATCH * 28
    assert outcome.run["model_flops"] == pytest.approx(outcome.job.result()["flops"], rel=1e-9)


@pytest.mark.slow
def test_the_replica_with_longer_documents_is_named(cluster):
    outcome = cluster.train("uneven", "--bf16 --train-iters 30", ranks=2, tiny="packed=0")
    (finding,) = findings(outcome.run, "length_imbalance")
    assert finding["ranks"] == [1]
    # Rank 1 has 28 tokens in each row, and the mean replica 20. Other waits take their share too.
    assert 0.1 < finding["cost"] < 1 - 20 / 28 + 0.02


@pytest.mark.slow
def test_tokens_that_match_no_batch_give_no_mfu_and_one_line(cluster):
    outcome = cluster.train("unpadded", "--bf16", ranks=2, how=(), tiny="line=unpadded")
    assert (outcome.run["steps"], outcome.run["mfu"]) == (ITERATIONS, None)
    (line,) = outcome.our_lines()
    assert "251 tokens a step match neither" in line
    assert "MFU_AGENT_TOKEN_SCOPE" in line


@pytest.mark.slow
def test_the_megatron_core_example_is_counted_under_tensor_parallelism(cluster):
    example = wheels.ROOT / "examples" / "megatron_core_loop.py"
    argv = [example, "--tensor-parallel", 2, "--steps", 3, "--backend", "gloo"]
    run = cluster.start("core", argv, ranks=2).run
    per_token = 6 * (2 * 12 * 128**2 + 128 * 256) + 2 * 3 * 4 * 128 * (64 + 1) / 2
    assert (run["tokens"], run["model_flops"]) == (3 * 4 * 64, 3 * 4 * 64 * per_token)
    assert run["precision"] == {"fp32": 1}


def test_the_one_line_example_applies_to_megatron(tmp_path):
    source = wheels.unpacked(wheels.CURRENT[0]) / "megatron/training/training.py"
    patch = wheels.ROOT / "examples" / "megatron_one_line.patch"
    subprocess.run([program("patch"), "-o", tmp_path / "training.py", source, patch], check=True)
    assert "mfu_agent.report_step(" in (tmp_path / "training.py").read_text()
