"""Example data that ships with the package."""

from pathlib import Path

import pandas as pd

__all__ = ["salamanders"]


def salamanders() -> pd.DataFrame:
    """Counts of stream salamanders at 23 sites in Kentucky, each visited four times (644 rows).

    Collected by Price et al. (2016), Journal of Applied Ecology 53, and published as Price et al. (2015),
    Dryad, doi:10.5061/dryad.5m8f6. This is the table as the R package glmmTMB distributes it.

    Returns:
        A new table with `site`, `mined` (whether mountaintop mining affects the site), `cover` (amount of cover
            objects), `sample` (the visit), `DOP` (days since precipitation), `Wtemp` (water temperature), `DOY`
            (day of the year), `spp` (species, with life stage) and `count`. The four measurements are standardised.
    """
    return pd.read_csv(Path(__file__).with_name("salamanders.csv"))
