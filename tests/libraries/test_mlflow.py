"""MLflow's autolog wraps `keras.Model.fit`."""

import os

import pytest

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

import mlflow

from safetrain import SafeTrainer
from tests.zoo import data, linear, no_keras_loop


@pytest.mark.parametrize("flavor", ["keras", "tensorflow"])
def test_autolog_records_a_trainers_fit(flavor, tmp_path):
    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/runs.db")
    (autolog := getattr(mlflow, flavor).autolog)(log_models=False)
    try:
        history = (trainer := SafeTrainer(model := linear())).fit(*data(), epochs=3, batch_size=11, verbose=0).history
    finally:
        autolog(disable=True)
    mlflow.flush_async_logging()
    run = mlflow.last_active_run()
    logged = mlflow.MlflowClient().get_metric_history(run.info.run_id, "loss")
    assert [each.value for each in sorted(logged, key=lambda each: each.step)] == pytest.approx(history["loss"])
    assert run.data.params["batch_size"] == "11"
    assert no_keras_loop(model)
    assert trainer.plan.watcher is None
