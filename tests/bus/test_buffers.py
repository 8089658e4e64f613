from bus import buffers


def test_a_buffer_is_not_used_again_while_any_view_of_it_lives():
    view = buffers.take(100)[10:20]
    view[:] = b"0123456789"
    for other in [buffers.take(100) for _ in range(20)]:
        other[:] = bytes(100)
    assert view == b"0123456789"
