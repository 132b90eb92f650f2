"""The script that torchrun starts in each process: `distributed_worker.py DIRECTORY CLI_ARGUMENTS...`.

It runs `python -m circuits CLI_ARGUMENTS...`, and then saves the workloads' outputs in `DIRECTORY`. One launch serves
both, because importing the libraries takes longer than either.
"""

import runpy
import sys
import warnings

if __name__ == "__main__":
    output_directory = sys.argv.pop(1)
    try:
        runpy.run_module("circuits", run_name="__main__", alter_sys=True)
    except SystemExit as exit_request:
        if exit_request.code:
            raise

    # These imports follow the command, which must start with no library imported.
    import search_stops
    import workloads

    warnings.simplefilter("ignore")
    workloads.save_process_outputs(output_directory)
    search_stops.save_stopped_searches(output_directory)
