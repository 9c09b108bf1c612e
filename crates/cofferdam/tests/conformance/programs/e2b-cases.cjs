// Drives the server with E2B's JavaScript SDK. The environment points it at loopback.
const assert = require("node:assert/strict");
const { Sandbox } = require("e2b");

async function main() {
  const box = await Sandbox.create({ envs: { A: "1" }, metadata: { made: "by js" } });
  assert.equal((await box.commands.run("echo $A; whoami")).stdout, "1\nuser\n");
  await assert.rejects(box.commands.run("exit 3"), (error) => error.exitCode === 3);
  await box.files.makeDir("seen");
  let notice;
  const noticed = new Promise((resolve) => (notice = resolve));
  const watch = await box.files.watchDir("seen", notice);
  await box.files.write("seen/é.txt", "hello");
  await noticed;
  await watch.stop();
  assert.equal(await box.files.read("seen/é.txt"), "hello");
  assert.equal(await (await fetch(await box.downloadUrl("seen/é.txt"))).text(), "hello");

  let screen = "";
  const terminal = await box.pty.create({ cols: 100, rows: 40, onData: (data) => (screen += Buffer.from(data)) });
  await box.pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
  await terminal.wait();
  assert.match(screen, /40 100/);

  const listed = await Sandbox.list({ query: { metadata: { made: "by js" } } }).nextItems();
  assert.deepEqual(listed.map((each) => each.sandboxId), [box.sandboxId]);
  await box.kill();
  assert.equal(await box.isRunning(), false);
}

main().catch((error) => {
  console.error(error);
  process.exit(1);
});
