"""Real processes on loopback. `run_cases.one_of_several` is their side of these tests."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import mno_ext as mno
from mno_ext.data import split_data
from mno_ext.training.processes import Processes
from run_cases import decay, first_gradients, one_of_several, one_task_a_row, processes


# With three, the order of a sum of gradients changes its rounding.
@pytest.fixture(scope="module", params=[2, 3])
def seen(request, tmp_path_factory):
    folder, size = tmp_path_factory.mktemp("team"), request.param
    team = [processes.Process(target=one_of_several, args=(r, size, folder)) for r in range(size)]
    for member in team:
        member.start()
    try:
        for member in team:
            member.join(180)
            assert member.exitcode == 0
    finally:
        for member in team:
            member.kill()
    assert not (folder / "unseen").exists()  # only the leader writes
    return [torch.load(folder / f"{rank}.pt") for rank in range(size)]


def equal(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def test_unequal_shards_give_the_gradients_of_one_process(seen):
    assert len(split_data(one_task_a_row()).train) % len(seen)
    for member in seen:
        torch.testing.assert_close(member["gradients"], first_gradients(), rtol=1e-4, atol=1e-7)


def test_a_time_budget_ends_at_the_same_step_everywhere(seen):
    for member in seen[1:]:
        equal(member["timed"], seen[0]["timed"])


def test_one_process_s_callback_stops_all(seen):
    for member in seen:
        equal(member["called back"], (seen[0]["called back"][0], 20))


def test_all_take_the_scale_that_the_leader_s_trials_chose(seen):
    for member in seen:
        equal(member["tried"], (seen[0]["tried"][0], 30))


def test_all_take_the_leader_s_choice_between_a_kernel_and_a_network(seen):
    for member in seen:
        assert "branches.runs" in "".join(member["chosen"][0])
        equal(member["chosen"], seen[0]["chosen"])


def test_a_signal_to_one_process_stops_all_and_they_resume_exactly(seen):
    for member in seen:
        assert "SIGTERM; step 13" in member["stopped"]
        equal(member["resumed"], seen[0]["unbroken"])


def test_processes_with_different_data_are_refused(seen):
    for member in seen:
        assert "differs from process 0 in its data: alpha is" in member["refusal"]


def test_shards_partition_the_samples_and_keep_tasks_together():
    samples, tasks, shards = torch.arange(3, 40), torch.arange(40) % 8, []
    for rank in range(3):
        team = Processes()
        team.group, team.rank, team.size = object(), rank, 3
        shards.append(team.shard(samples, tasks))
    assert torch.cat(shards).sort().values.equal(samples)
    assert sum(len(tasks[shard].unique()) for shard in shards) <= 8 + 2


def test_torchrun(tmp_path):
    np.savez(tmp_path / "data.npz", **decay())
    launch = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
    launch += " --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    train = "-m mno_ext train data.npz --out run --model separable --steps 40 --no-report"
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(
        [sys.executable, *launch.split(), *train.split()],
        cwd=tmp_path,
        env=os.environ | loopback,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Wrote") == done.stderr.count("Validating") == 1
    assert json.loads((tmp_path / "run/history.json").read_text())["settings"]["processes"] == 2
    model = mno.load(tmp_path / "run/model.safetensors")
    assert mno.evaluate(model, mno.Dataset(**decay())).relative_l2["mean"] < 0.1


def test_distributed_needs_a_launcher():
    with pytest.raises(ValueError, match="launched by torchrun"):
        mno.fit(mno.Dataset(**decay()), steps=1, distributed=True)
