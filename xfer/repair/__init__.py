"""What comes after a receipt: restored sinks, audits, repairs, and fetching files back.

`service.py` is the way in. At an origin, `audit.py` and `fetch.py` walk the index of shipped files
and ask a sink about them through `query_client.py`. At the sink, `query_server.py` answers with
`read_back.py`. `repairer.py` sends again what an audit finds missing or damaged.
"""
