"""The kinds of answer, each one module behind the interface in task.py.

Nothing outside this folder tests a task's name. The modules are imported on first use, so that `--help`
can list the names without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dinocli.tasks.task import Task

# Without --task, the first that suits the examples is used.
TASKS = {
    "objects": "object_detection.ObjectDetector",
    "masks": "segmentation.Segmenter",
    "numbers": "regression.Regressor",
    "tags": "tagging.Tagger",
    "classes": "classification.Classifier",
    "anomalies": "anomaly_detection.AnomalyDetector",
}


def task_named(name: str) -> "type[Task]":
    module, _, attribute = TASKS[name].rpartition(".")
    found: type[Task] = getattr(import_module(f"{__name__}.{module}"), attribute)
    return found
