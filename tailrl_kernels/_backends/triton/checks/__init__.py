"""How each launcher is checked at its first use: see runtime/first_use.py.

An option that a kernel reads at run time is not the caller's here, but takes each of its values.
"""
