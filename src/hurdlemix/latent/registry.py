"""Maps each kind of structured term to its process."""

from hurdlemix.design import StructuredSpec
from hurdlemix.latent.autoregressive import AutoregressiveProcess, OrnsteinUhlenbeckProcess
from hurdlemix.latent.graph import GraphProcess
from hurdlemix.latent.matern import MaternProcess
from hurdlemix.latent.process import LatentProcess, Resolution
from hurdlemix.latent.relatedness import RelatednessProcess
from hurdlemix.latent.separable import SeparableProcess, select_times


def make_process(spec: StructuredSpec, resolution: Resolution | None = None) -> LatentProcess:
    """Return the unit-variance process on a term's training nodes; `resolution` replaces that of a `matern` term."""
    match spec.kind:
        case "ar1":
            return AutoregressiveProcess(spec.nodes)
        case "ou":
            return OrnsteinUhlenbeckProcess(spec.nodes)
        case "known":
            return RelatednessProcess(spec.matrix, spec.nodes.codes)
        case "car":
            return GraphProcess(spec.matrix)
    field = MaternProcess.from_nodes(spec.nodes, spec.nu, resolution or Resolution(spec.resolution or 0.0, False))
    if spec.nodes.coordinates.shape[1] == 2:
        return field
    return SeparableProcess(field, AutoregressiveProcess(select_times(spec.nodes)))
