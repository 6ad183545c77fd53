"""The public functions, each with the operator behind it."""

# No public function leads to these. They register private operators, which exported programs name, and F.linear.
from . import attend, attend_prompt, dense, project, rotate  # noqa: F401
