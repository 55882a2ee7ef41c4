"""The compiler. Each pass takes a `Program` and returns one; `engine/_plan.py` lists them."""
