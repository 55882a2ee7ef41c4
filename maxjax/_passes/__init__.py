"""The compiler. Most passes take a `Program` and return one.

`engine/_plan.py` runs those that need only types, and `engine/_compiled.py` those that need sizes.
Each module's docstring shows a program before (left) and after (right), without most types.
"""
