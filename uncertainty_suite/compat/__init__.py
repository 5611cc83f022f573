"""What exists only for the names and files of other libraries.

`names`, `configs` and `tables` serve Monitizer's and MindArmour's users. They hold tables, and
readers and writers of plain values, and import nothing above `core`. `uncertainty_wizard` lies on
top of the whole library and needs Keras, so this file must not import it.
"""
