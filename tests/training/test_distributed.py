"""Two gloo ranks. The trainer below reports from each, and gives one of them a bad batch."""

import textwrap

import torch
from workspace import read_json

OBSERVED = """
    import torch
    from nnunet_mamba.training import validation
    from nnunet_mamba.training.trainers import nnUNetTrainerCSMUNet

    class Observed(nnUNetTrainerCSMUNet):
        steps = 0

        def train_step(self, batch):
            self.steps += 1
            if (self.current_epoch, self.steps, self.local_rank) == (0, 2, 1):
                batch["data"][:] = torch.nan
            return super().train_step(batch)

        def perform_actual_validation(self, *arguments):
            predicted, prediction = [], validation.Prediction
            validation.Prediction = lambda scan, *rest: predicted.append(scan.name) or prediction(scan, *rest)
            super().perform_actual_validation(*arguments)
            weights = {key: value.detach() for key, value in self.bare_network.named_parameters()}
            finite = all(buffer.isfinite().all() for buffer in self.bare_network.buffers())
            report = {"weights": weights, "predicted": predicted, "finite": finite}
            torch.save(report, f"{self.output_folder}/rank{self.local_rank}.pt")
"""


def test_two_ranks_skip_together_end_equal_resume_and_validate_each_case_once(workspace):
    (workspace.root / "trainers").mkdir()
    (workspace.root / "trainers" / "observed.py").write_text(textwrap.dedent(OBSERVED))
    fold = workspace.model("Observed") / "fold_0"
    words = "train", 999, "quick", 0, "-tr", "Observed", "-device", "cpu"
    launches = [
        ("torchrun", "--nproc-per-node", 2, "--standalone", "--local-addr", "127.0.0.1", "-m", "nnunet_mamba", *words),
        ("nnunet-mamba", *words, "-num_gpus", 2, "--c"),
    ]
    for epochs, launch in enumerate(launches, 1):
        workspace.configure(epochs=epochs, iterations_per_epoch=3, batch_size=3)
        output = workspace.run(*launch, nnUNet_extTrainer=workspace.root / "trainers").succeeds()
        assert output.count("Skipped a batch") == (2 if epochs == 1 else 0)  # each rank says so
        checkpoint = workspace.checkpoint(trainer="Observed")
        assert checkpoint["optimizer_state"]["state"][0]["step"] == 3 * epochs - 1

        first, second = (torch.load(fold / f"rank{rank}.pt") for rank in range(2))
        torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
        assert first["finite"] and second["finite"]
        assert [first["predicted"], second["predicted"]] == [[case] for case in sorted(workspace.split()["val"])]
        assert len(read_json(fold / "validation" / "summary.json")["metric_per_case"]) == 2
