"""A cached property for objects that different threads compute at once."""

import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    cached_property = functools.cached_property
else:

    class cached_property(functools.cached_property):
        """Without the lock that Python 3.11 shares among all instances. Two threads may both compute one value."""

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))
