"""What exists only for the names and files of Monitizer and MindArmour.

These are tables, and readers and writers of plain values. They import nothing above `core`.
"""
