"""What agreement means, by task: a file for each says how it is recognized, tallied and described."""

from onnxhone.measure.tasks import classify, embed, keypoints, multilabel, segment, tensor, text

# An output has the first task that recognizes it. `detect` reads several outputs at once, and comes before them all.
SINGLE_OUTPUT = {
    "keypoints": keypoints.TASK,
    "segment": segment.TASK,
    "embed": embed.TASK,
    "text": text.TASK,
    "multilabel": multilabel.TASK,
    "classify": classify.TASK,
    "tensor": tensor.TASK,
}
TASKS = ("detect", *SINGLE_OUTPUT)
