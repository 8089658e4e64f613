"""What comes after a receipt: restored sinks, audits, repairs, and fetching files back.

`desk.py` is the way in. At an origin an `audit` or a `fetch` puts `questions` about what was
`sent`, and at a sink `answers` has a `checker` read the files back.
"""
