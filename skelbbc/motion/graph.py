"""Dense operators from a skeleton's graph. At a few dozen joints, dense products beat message passing."""

from functools import cache

import torch
from scipy.sparse.csgraph import shortest_path
from torch import Tensor

from skelbbc.motion.skeleton import Skeleton


@cache
def adjacency(skeleton: Skeleton) -> Tensor:
    """(joints, joints): 1 where a bone joins two joints."""
    from torch_geometric.utils import to_dense_adj  # takes seconds to import

    return to_dense_adj(skeleton.graph.edge_index, max_num_nodes=len(skeleton.joints))[0]


@cache
def hops(skeleton: Skeleton) -> Tensor:
    """(joints, joints): the number of bones between two joints."""
    from torch_geometric.utils import to_scipy_sparse_matrix

    matrix = to_scipy_sparse_matrix(skeleton.graph.edge_index, num_nodes=len(skeleton.joints))
    return torch.from_numpy(shortest_path(matrix.tocsr(), unweighted=True)).long()
