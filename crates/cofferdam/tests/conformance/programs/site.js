// A web site on ADDRESS: HTTP on 80, HTTP/2 or 1.1 over TLS on 443, and only HTTP/1.1 over TLS on 8443.
// It writes ca.pem, and a line in `requests` for each request.
const [fs, crypto, zlib] = ["fs", "crypto", "zlib"].map(require);
const key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
require("child_process").execSync(
  `openssl req -x509 ${key} -subj /CN=test-ca -addext keyUsage=keyCertSign -keyout ca.key -out ca.pem
   openssl req -x509 ${key} -subj /CN=mock -CA ca.pem -CAkey ca.key -keyout server.key -out server.pem \
     -addext basicConstraints=CA:false -addext subjectAltName=DNS:a.test,DNS:b.test`,
  { stdio: "ignore" },
);
const tls = { key: fs.readFileSync("server.key"), cert: fs.readFileSync("server.pem") };

function record({ httpVersion: version, method, url, headers }) {
  fs.appendFileSync("requests", JSON.stringify({ version, method, url, headers }) + "\n");
}

let waiting;
function serve(request, response) {
  record(request);
  const shown = `<${request.headers.authorization}>`;
  if (request.url == "/events") {
    // The second event comes only once the client has seen the first, and asked for /next.
    response.writeHead(200, { "content-type": "text/event-stream" });
    response.write("data: first\n\n");
    waiting = response;
  } else if (request.url == "/next") {
    waiting.end("data: second\n\n");
    response.end();
  } else if (request.url == "/duplex") {
    request.pipe(response);
  } else if (request.url == "/echo" && /gzip/.test(request.headers["accept-encoding"])) {
    response.writeHead(200, { "content-encoding": "gzip" }).end(zlib.gzipSync(shown));
  } else if (request.url == "/echo") {
    response.writeHead(200, { "x-echo": shown }).write(shown.slice(0, -4));
    setTimeout(() => response.end(shown.slice(-4)), 5);
  } else {
    request.resume().on("end", () => response.end("site\n"));
  }
}

// Answers each short WebSocket frame with its own text.
function upgrade(request, socket) {
  record(request);
  const proof = request.headers["sec-websocket-key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11";
  const accept = crypto.createHash("sha1").update(proof).digest("base64");
  socket.write(`HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: ${accept}\r\n\r\n`);
  socket.on("error", () => {}).on("data", (frame) => {
    const text = frame.subarray(6).map((byte, index) => byte ^ frame[2 + (index % 4)]);
    socket[frame[0] == 0x88 ? "end" : "write"](Buffer.concat([Buffer.from([frame[0], text.length]), text]));
  });
}

const servers = [
  [80, require("http").createServer(serve)],
  [443, require("http2").createSecureServer({ ...tls, allowHTTP1: true }, serve).on("upgrade", upgrade)],
  [8443, require("https").createServer(tls, serve)],
];
Promise.all(servers.map(([port, server]) => new Promise((up) => server.listen(port, process.argv[1], up)))).then(() => {
  console.log("ready");
  process.stdin.resume().on("end", () => process.exit());
});
