"""Our Inductor passes, in the order in which they run."""

from typing import Any

from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph

from megabpdec_kernels import column_sums, concatenation


class Passes(CustomGraphPass):
    def __call__(self, graph: Graph) -> None:
        concatenation.concatenate_in_place(graph)
        column_sums.join_column_sums(graph)

    def uuid(self) -> Any:
        """Part of the key of Inductor's cache."""
        return get_hash_for_files((__file__, column_sums.__file__, concatenation.__file__))
