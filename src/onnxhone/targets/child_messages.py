"""The errors of OpenCV, OpenVINO and onnxruntime-web, without what only their makers can use."""

import re

from onnxhone.targets.ort_messages import readable

_LONGEST = 300
_PLACE = r"\S+\.(?:cpp|hpp|cc|h):\d+:?"
_REWRITES = (
    (r"\[ ?(?:ERROR|WARN):[^\]]*\] global \S+ \S+", ""),  # OpenCV's log.
    (rf"OpenCV\(\S+\) {_PLACE} error: \(-215:[^)]*\)", "it requires"),
    (rf"OpenCV\(\S+\) {_PLACE} error: \([^)]*\)| ?in function '[^'\n]*'", ""),
    (rf"Exception from {_PLACE}|Check '.*?' failed at {_PLACE}", ""),
    (r"While validating node '.*?' with friendly_name '.*?':|FrontEnd API failed with \w+:|\nSummary:", ""),
    (r"Model wasn't fully converted\.(?: Failed operations detailed log:)?|\n-- \S+ with a message:|\n--", ""),
    (r"While validating ONNX node '<Node\((\w+)\): (.*?)>':", r"in \1 node '\2':"),
    (r"(?:Can't create a session|failed to call \w+\(\))\. ERROR_CODE: \d+, ERROR_MESSAGE:|\[\w+InferenceError\]", ""),
    (r"[\s>]*\n[\s>]*", " "),
)


def gist(text: str) -> str:
    """Of a long one the end, where the cause is."""
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    line = readable(text)
    return line if len(line) <= _LONGEST else f"...{line[-_LONGEST:]}"
