// Stand-ins for model services, a login's server and a registry of what is in ../registry, over TLS on ADDRESS, as the NAMES that follow it.
// It writes ca.pem, and a line in `requests` for each request.
const [fs, crypto, zlib] = ["fs", "crypto", "zlib"].map(require);
const [address, ...names] = process.argv.slice(1);
const key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
require("child_process").execSync(
  `openssl req -x509 ${key} -subj /CN=test-ca -addext keyUsage=keyCertSign -keyout ca.key -out ca.pem
   openssl req -x509 ${key} -subj /CN=mock -CA ca.pem -CAkey ca.key -keyout server.key -out server.pem \
     -addext basicConstraints=CA:false -addext subjectAltName=${names.map((name) => `DNS:${name}`)}`,
  { stdio: "ignore" },
);

// The model. A prompt of `please-TASK` gets that task's steps, one for each request.
const TASKS = {
  edit: [{ write: "note.txt" }, { run: "[[ -f note.txt ]] && git add note.txt && git commit -m 'Add a note' && echo sum=$((6*7))" }],
  fetch: [{ run: "curl -sS https://a.test/page" }],
  recall: [],
};
function decide(history, result, hasTools) {
  const text = JSON.stringify(history ?? "");
  const asked = [...text.matchAll(/please-(edit|fetch|recall)/g)].pop();
  if (!asked || !hasTools) return { say: '{"complexity_reasoning":"None","complexity_score":1}' };
  const step = TASKS[asked[1]][text.slice(asked.index).split(result).length - 1];
  const known = ["sum=42", "a page"].filter((fact) => text.includes(fact));
  return step ?? { say: `Finished, knowing [${known}].` };
}
const id = () => crypto.randomBytes(8).toString("hex");
const workspace = require("path").resolve("../project");
function stream(response, events) {
  response.writeHead(200, { "content-type": "text/event-stream" });
  response.end(events.map((event) => `${event.type ? `event: ${event.type}\n` : ""}data: ${JSON.stringify(event)}\n\n`).join(""));
}
const json = (response, status, value) => response.writeHead(status, { "content-type": "application/json" }).end(JSON.stringify(value));

function messages(body, response) {
  const tools = (body.tools ?? []).map((tool) => tool.name);
  const { say, write, run } = decide(body.messages, '"tool_result"', tools.length);
  const name = tools.find((name) => name.toLowerCase() == (write ? "write" : "bash"));
  const input = write ? { [name == "Write" ? "file_path" : "filePath"]: `${workspace}/${write}`, content: "hello\n" } : { command: run, description: "A step" };
  const usage = { input_tokens: 1, output_tokens: 1 };
  stream(response, [
    { type: "message_start", message: { id: `msg_${id()}`, type: "message", role: "assistant", model: body.model, content: [], usage } },
    { type: "content_block_start", index: 0, content_block: say ? { type: "text", text: "" } : { type: "tool_use", id: `toolu_${id()}`, name, input: {} } },
    { type: "content_block_delta", index: 0, delta: say ? { type: "text_delta", text: say } : { type: "input_json_delta", partial_json: JSON.stringify(input) } },
    { type: "content_block_stop", index: 0 },
    { type: "message_delta", delta: { stop_reason: say ? "end_turn" : "tool_use" }, usage },
    { type: "message_stop" },
  ]);
}

function responses(body, response) {
  const { say, write, run } = decide(body.input, '"function_call_output"', true);
  const cmd = run ?? `apply_patch <<'END'\n*** Begin Patch\n*** Add File: ${write}\n+hello\n*** End Patch\nEND`;
  const item = say
    ? { type: "message", id: `msg_${id()}`, role: "assistant", content: [{ type: "output_text", text: say }] }
    : { type: "function_call", call_id: `call_${id()}`, name: "exec_command", arguments: JSON.stringify({ cmd }) };
  stream(response, [
    { type: "response.created", response: { id: "resp" } },
    { type: "response.output_item.done", item },
    { type: "response.completed", response: { id: "resp" } },
  ]);
}

function generate(body, response, url) {
  const { say, write, run } = decide(body.contents, '"functionResponse"', body.tools?.length);
  const call = write ? { name: "write_file", args: { file_path: `${workspace}/${write}`, content: "hello\n" } } : { name: "run_shell_command", args: { command: run } };
  const answer = { candidates: [{ content: { role: "model", parts: [say ? { text: say } : { functionCall: call }] }, finishReason: "STOP" }] };
  url.includes("stream") ? stream(response, [answer]) : json(response, 200, answer);
}

// The login. Each refresh spends both tokens, and an old refresh token ends the login, as at real servers.
let generation = 0;
function token(fields, response) {
  const isGood = fields.grant_type == "refresh_token" ? fields.refresh_token == `real-refresh-${generation}` : fields.code == "good-code";
  if (!isGood) {
    generation = NaN;
    return json(response, 400, { error: "invalid_grant", error_description: `not ${fields.refresh_token}` });
  }
  if (fields.scope != "same") generation += 1;
  const tokens = { access_token: `real-access-${generation}`, refresh_token: `real-refresh-${generation}` };
  setTimeout(() => json(response, 200, { ...tokens, token_type: "Bearer", expires_in: 3600, scope: "user:inference" }), fields.scope == "slow" ? 2000 : 100);
}

function serve(request, response, text) {
  const { method, url, headers } = request;
  fs.appendFileSync("requests", JSON.stringify({ method, url, headers }) + "\n");
  const body = text.startsWith("{") ? JSON.parse(text) : Object.fromEntries(new URLSearchParams(text));
  const [kind, value = kind] = headers.authorization?.split(" ") ?? [];
  const given = headers["x-api-key"] ?? headers["x-goog-api-key"] ?? (kind == "Basic" ? atob(value).split(":")[1] : value);
  const file = `../registry${url.replace(/\/$/, "/index.html")}`;
  response.setHeader("www-authenticate", 'Basic realm="test"');
  if (url.endsWith("/token")) token(body, response);
  else if (url == "/page") response.end("a page\n");
  else if (url.endsWith("/hello")) json(response, 200, {});
  else if (given != "made-up-key" && given != `real-access-${generation}`) json(response, 401, { error: { message: "who is that?" } });
  else if (url == "/me") response.end("welcome\n");
  else if (/^\/v1\/messages(\?|$)/.test(url)) messages(body, response);
  else if (url.endsWith("/responses")) responses(body, response);
  else if (/generateContent/i.test(url)) generate(body, response, url);
  else if (fs.existsSync(file)) response.writeHead(200, { "content-type": "text/html" }).end(fs.readFileSync(file));
  else json(response, 404, {});
}

require("https")
  .createServer({ key: fs.readFileSync("server.key"), cert: fs.readFileSync("server.pem") }, async (request, response) => {
    const bytes = Buffer.concat(await request.toArray().catch(() => []));
    serve(request, response, (request.headers["content-encoding"] == "gzip" ? zlib.gunzipSync(bytes) : bytes).toString());
  })
  .on("upgrade", (_, socket) => socket.on("error", () => {}).end("HTTP/1.1 426 Upgrade Required\r\nContent-Length: 0\r\n\r\n"))
  .listen(443, address, () => {
    console.log("ready");
    process.stdin.resume().on("end", () => process.exit());
  });
