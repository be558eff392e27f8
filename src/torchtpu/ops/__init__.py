"""Pure lowerings from ATen to JAX, one file for each family. Importing them fills `table`."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
