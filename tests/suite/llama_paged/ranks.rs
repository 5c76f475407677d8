//! A model that is split among processes.

use super::golden::*;
use super::*;
use crate::support::goldens::{self, EXACT, ROUNDED};
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Stdio};

/// Each stored model, and its golden file.
fn models() -> impl Iterator<Item = (String, String)> {
    goldens::all().into_iter().map(|stored| (stored.model, stored.golden))
}

fn split(model: &str, ranks: &str) -> Command {
    on(CPU, model, "f32", &["--ranks", ranks, "--threads", "1"])
}

#[test]
fn two_ranks_match_every_golden_file() -> Result<()> {
    models()
        .try_for_each(|(model, golden)| check(&mut split(&model, "2"), &golden, EXACT).map(drop))?;
    check(&mut on(CPU, TINY, "bf16", &["--ranks", "2"]), &format!("{TINY}/expected.jsonl"), ROUNDED)
        .map(drop)
}

#[test]
fn four_ranks_match_where_the_model_divides() -> Result<()> {
    let mut matched = 0;
    for (model, golden) in models() {
        match check(&mut split(&model, "4"), &golden, EXACT) {
            Ok(_) => matched += 1,
            refused => assert_error(refused, &["among 4 ranks", "would do: [1, 2]"]),
        }
    }
    assert_eq!(matched, 10);
    Ok(())
}

#[test]
fn flags_that_make_no_group() {
    for (flags, cause) in [
        (
            "--ranks 3",
            "among 3 ranks, as it has 4 heads. These numbers of ranks would do: [1, 2, 4]",
        ),
        ("--ranks 65", "1..=64"),
        ("--rank 1", "--leader"),
        ("--leader 127.0.0.1:0", "--ranks"),
        ("--leader 127.0.0.1:0 --ranks 2 --rank 2", "there is no rank 2"),
        ("--leader 127.0.0.1 --ranks 2 --rank 0", "cannot listen for ranks on 127.0.0.1"),
        ("--leader 127.0.0.1 --ranks 2 --rank 1", "cannot join rank 0 at 127.0.0.1"),
        ("--gpus 0,1", "cannot be used with"),
    ] {
        let mut command = on_cpu(TINY, &["--prompts", &format!("{TINY}/expected.jsonl")]);
        assert_error(answers(command.args(flags.split(' '))), &[cause]);
    }
}

/// Ranks that were each started by hand, as on several machines.
struct Machines(Vec<Child>);

impl Machines {
    fn start(ranks: usize, command: impl Fn(usize) -> Command) -> Result<Self> {
        let (mut all, mut leader) = (Self(Vec::new()), "127.0.0.1:0".to_string());
        for rank in 0..ranks {
            let mut command = command(rank);
            command.args([
                "--rank",
                &rank.to_string(),
                "--ranks",
                &ranks.to_string(),
                "--leader",
                &leader,
            ]);
            all.0.push(
                command
                    .stdin(Stdio::piped())
                    .stdout(Stdio::piped())
                    .stderr(Stdio::piped())
                    .spawn()?,
            );
            if rank == 0 {
                let notes = all.0[0].stderr.as_mut().unwrap();
                let mut line = String::new();
                while !line.starts_with("waiting for") {
                    line = first_line(&mut *notes)?;
                }
                leader = line.split_whitespace().last().unwrap().into();
            }
        }
        Ok(all)
    }

    /// Whether a rank succeeded, and what it wrote to stderr.
    fn end_of(&mut self, rank: usize) -> Result<(bool, String)> {
        let errors = std::io::read_to_string(self.0[rank].stderr.take().unwrap())?;
        Ok((self.0[rank].wait()?.success(), errors))
    }

    fn match_golden(command: impl Fn(usize) -> Command, golden: &str) -> Result<()> {
        let wanted = json_lines(&std::fs::read_to_string(golden)?)?;
        let steps =
            wanted.iter().map(|row| numbers(row, "tokens").len()).max().unwrap().to_string();
        let mut all = Self::start(2, |rank| {
            let mut command = command(rank);
            command.args(["--json", "--max-tokens", &steps, "--prompts", golden]);
            command
        })?;
        let rows = json_lines(&std::io::read_to_string(all.0[0].stdout.take().unwrap())?)?;
        for rank in 0..2 {
            let (succeeded, errors) = all.end_of(rank)?;
            ensure!(succeeded, "rank {rank}: {errors}");
        }
        assert_eq!(rows.len(), wanted.len());
        rows.iter().zip(&wanted).try_for_each(|(got, want)| check_row(got, want, EXACT).map(drop))
    }
}

impl Drop for Machines {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|child| drop(child.kill().and(child.wait())));
    }
}

fn first_line(from: impl Read) -> Result<String> {
    Ok(BufReader::with_capacity(1, from).lines().next().context("it wrote nothing")??)
}

#[test]
fn ranks_on_several_machines() -> Result<()> {
    Machines::match_golden(|_| on_cpu(TINY, &["--dtype", "f32"]), &format!("{TINY}/expected.jsonl"))
}

/// NCCL lets two ranks share a GPU if they seem to be on different hosts.
#[cfg(feature = "nccl")]
#[test]
fn two_nccl_ranks_on_one_cuda_device() -> Result<()> {
    let _gpu = share_gpu();
    for (model, golden) in models().filter(|(model, _)| !model.contains("/gguf/")) {
        let command = |rank: usize| {
            let mut command = program();
            command.args(["--model", &model, "--dtype", "f32"]);
            command.env("NCCL_HOSTID", format!("host-{rank}")).env("NCCL_SOCKET_IFNAME", "lo");
            command
        };
        Machines::match_golden(command, &golden).context(model.clone())?;
    }
    Ok(())
}

#[cfg(unix)]
#[test]
fn the_others_end_when_a_rank_dies_or_freezes() -> Result<()> {
    use std::io::Write;
    let model = ChatModel::new()?;
    for (lost, signal, cause) in [
        (2, "KILL", "rank 2 is gone"),
        (0, "KILL", "rank 0 is gone"),
        (1, "STOP", "rank 1 has been silent for 10s"),
    ] {
        let mut all = Machines::start(4, |_| model.with(&["--chat", "--max-tokens", "3"]))?;
        // After one answer, rank 0 waits for the next question.
        all.0[0].stdin.as_mut().unwrap().write_all(b"Hi\n")?;
        first_line(all.0[0].stdout.as_mut().unwrap())?;
        run(Command::new("sh").args(["-c", &format!("kill -{signal} {}", all.0[lost].id())]))?;
        for rank in (0..4).filter(|&rank| rank != lost) {
            let (succeeded, errors) = all.end_of(rank)?;
            assert!(!succeeded && errors.contains(cause), "rank {rank}: {errors}");
        }
    }
    Ok(())
}

#[test]
fn rank_0_reports_what_another_cannot_do() -> Result<()> {
    let prompts = ["--json", "--prompts", &format!("{TINY}/expected.jsonl")];
    let mut all = Machines::start(2, |rank| on_cpu([TINY, "./tests/data/absent"][rank], &prompts))?;
    let (succeeded, errors) = all.end_of(0)?;
    assert!(
        !succeeded && errors.contains("rank 1 failed") && errors.contains("absent"),
        "{errors}"
    );
    Ok(())
}
