//! Tries two edits in forks of one sandbox, and applies the first that passes a test.
//!
//! Run it in an empty directory: `cargo run --example attempts`.

use cofferdam::{Builder, Command, ErrorKind};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    cofferdam::init();
    let base =
        Builder::new().policy("version = 1\nworkspace.mode = 'review'\nlimits.timeout = '10m'").create()?;
    base.exec(&Command::new(["sh", "-c", "cat > ~/test.sh"]).input("grep -q 42 answer.txt"))?;

    for guess in ["41", "42"] {
        let attempt = base.fork()?;
        attempt.exec(&Command::new(["sh", "-c", "echo $GUESS > answer.txt"]).env("GUESS", guess))?;
        let status = attempt.exec(&Command::new(["sh", "-c", "sh ~/test.sh"]))?.status;
        println!("guess {guess}: status {status}");
        if status == 0 {
            print!("{}", String::from_utf8_lossy(&attempt.diff()?));
            println!("applied {:?}", attempt.apply()?.applied);
        }
        attempt.remove()?;
    }
    match base.rollback("before") {
        Err(error) if error.kind() == ErrorKind::NotFound => println!("there is no snapshot to go back to"),
        other => other?,
    }
    Ok(base.remove()?)
}
