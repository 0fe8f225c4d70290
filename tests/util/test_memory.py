import resource
import subprocess
import sys
from textwrap import dedent


def test_release_free_memory_returns_freed_blocks_below_a_live_one():
    script = """
        from pathlib import Path
        from nbmilter.util.memory import release_free_memory

        def count_resident_pages():
            return int(Path("/proc/self/statm").read_text().split()[1])

        blocks = [b"x" * 100_000 for _ in range(400)]
        del blocks[:-1]
        page_count = count_resident_pages()
        release_free_memory()
        print(page_count - count_resident_pages())
    """
    output = subprocess.check_output([sys.executable, "-c", dedent(script)])
    assert int(output) * resource.getpagesize() > 20_000_000
