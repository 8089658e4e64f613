from bus import buffers

POOLED = 4 << 20  # Smaller buffers are never reused.


def test_a_buffer_is_not_used_again_while_any_view_of_it_lives():
    view = buffers.take(POOLED)[10:20]
    view[:] = b"0123456789"
    for other in [buffers.take(POOLED) for _ in range(20)]:
        other[:100] = bytes(100)
    assert view == b"0123456789"


def test_a_buffer_is_used_again_once_its_last_view_has_gone():
    buffers.take(POOLED)[:4] = b"mark"
    assert buffers.take(POOLED)[:4] == b"mark"
