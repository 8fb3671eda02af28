"""The drop-in modules. A converted stock module runs the same code."""
