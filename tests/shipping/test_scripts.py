SBATCH = "infra/slurm/ray.sbatch"


def test_the_workflow_passes_actionlint(program):
    assert not program("actionlint", ".github/workflows/ci.yml").stdout


def test_the_shell_scripts_pass_shellcheck(program):
    assert not program("shellcheck", SBATCH, "docker/write-env", ".ci/run").stdout


def test_the_sbatch_script_refuses_to_run_outside_a_job(program):
    finished = program("bash", SBATCH, "virtex", env={"SLURM_JOB_ID": ""}, check=False)
    assert finished.returncode == 2 and "sbatch" in finished.stderr


def test_the_sbatch_script_takes_its_arguments_as_text(program):
    finished = program("bash", SBATCH, "$(echo virtex)", env={"SLURM_JOB_ID": "1"}, check=False)
    assert finished.returncode == 2 and "$(echo virtex)" in finished.stderr
