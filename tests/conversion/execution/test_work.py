"""Each kind of work splits, runs and reports itself, and the journal's records keep their keys."""

import json
from dataclasses import dataclass, replace

import moeconv
from moeconv.conversion.execution.job import Job
from moeconv.conversion.execution.layer_journal import LayerRecord
from moeconv.conversion.execution.output_checks import OutputChecks
from moeconv.conversion.options import OutputOptions, Resources
from moeconv.conversion.outcome import Outcome
from moeconv.conversion.planning.conversion import plan_dequantization
from moeconv.conversion.planning.work import Work, target_linears, target_mlps
from moeconv.models.model import open_model
from moeconv.report import Change, LayerReport
from moeconv.storage.header import TensorInfo
from moeconv.storage.journal import Entry
from moeconv.storage.shards import SameShard
from tests.support.checkpoints import load

STORED_OUTCOME = {
    "errors": {"up": [[1.0, 4.0]]},
    "kernel": "C5",
    "kernel_error": 0.01,
    "input_amax": [2.0, 3.0],
    "input_origin": "measured",
}


@dataclass(frozen=True)
class MeasuredCopy(Work):
    """A kind of work that nothing in the package knows."""

    tensor: TensorInfo

    def reads(self):
        return [self.tensor]

    def shard_groups(self):
        return [SameShard([self.tensor])]

    def run(self, worker, expert_range):
        return replace(worker.copy(self.tensor), outcome=Outcome(input_amax=[7.0]))

    def change(self):
        return Change("norms", "bf16", 1, self.tensor.nbytes, self.tensor.nbytes)

    def report(self, outcomes):
        return LayerReport(self.tensor.name, "bf16", "exact", {}, [], input_scale=outcomes[0].input_amax[0])


def test_a_new_kind_of_work_is_run_and_reported(converted, qwen, tmp_path):
    name = "model.norm.weight"
    plan = plan_dequantization(open_model(converted("mxfp8")), None)
    works = [MeasuredCopy(work.reads()[0]) if work.reads()[0].name == name else work for work in plan.works]
    job = Job(
        plan=replace(plan, works=works),
        command="test",
        folder=tmp_path,
        output=OutputOptions(),
        resources=Resources(),
        checks=OutputChecks(),
        progress=moeconv.Progress(),
    )
    report = job.run()
    assert [(layer.module, layer.input_scale) for layer in report.layers] == [(name, 7.0)]
    assert "norms" in [change.weights for change in report.changes]
    assert load(tmp_path)[name].equal(load(qwen)[name])


def test_works_name_their_targets(whole_nvfp4):
    works = plan_dequantization(open_model(whole_nvfp4), None).works
    assert "model.layers.1.mlp.experts" in target_mlps(works)
    assert "model.layers.0.self_attn.o_proj" in [weight.module for fused in target_linears(works) for weight in fused]


def test_a_layers_record_keeps_the_keys_of_earlier_journals():
    stored = {
        "amax": {"a": 1.5},
        "coverage": {"b": [3, 0]},
        "groups": {"b": [[2, STORED_OUTCOME]]},
        "steps": {"b": "AA"},
    }
    record = LayerRecord.from_entry(Entry([], stored))
    assert record.tokens_per_expert == {"b": [3, 0]}
    assert record.outcomes["b"][0].outcome.errors["up"][0].source == 4.0
    assert json.dumps(record.to_entry().result) == json.dumps(stored)
