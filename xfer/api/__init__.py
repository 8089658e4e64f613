"""The Python API. Users import its public names from the package `xfer`."""
