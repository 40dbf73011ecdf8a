// A server on the official SDK. Its tool `deploy` needs a second round. With `--http` it listens, and prints its URL.
import { createServer } from "node:http";
import { Readable } from "node:stream";

import { acceptedContent, createMcpHandler, inputRequired, isInitializeRequest, WebStandardStreamableHTTPServerTransport, McpServer } from "@modelcontextprotocol/server";
import { serveStdio } from "@modelcontextprotocol/server/stdio";

const requestedSchema = { type: "object", properties: { sure: { type: "boolean" } } };

function makeServer() {
  const server = new McpServer({ name: "releases", version: "1.0.0" }, { instructions: "Deploy with care." });
  server.registerTool("deploy", {}, async (context) => {
    if (acceptedContent(context.mcpReq.inputResponses, "check")?.sure) return { content: [{ type: "text", text: "deployed" }] };
    return inputRequired({ inputRequests: { check: inputRequired.elicit({ message: "Sure?", requestedSchema }) } });
  });
  server.registerTool("wipe", {}, async () => ({ content: [{ type: "text", text: "wiped" }] }));
  return server;
}

function listen() {
  const current = createMcpHandler(makeServer);
  // Before revision 2026-07-28, a second round needs a session.
  let session;
  const listener = createServer(async (incoming, outgoing) => {
    const { method, headers } = incoming;
    const body = method === "POST" ? Buffer.concat(await incoming.toArray()) : undefined;
    const begins = body && isInitializeRequest(JSON.parse(body));
    if (begins) {
      session = new WebStandardStreamableHTTPServerTransport({ sessionIdGenerator: () => crypto.randomUUID() });
      await makeServer().connect(session);
    }
    const request = new Request(`http://${headers.host}${incoming.url}`, { method, headers, body });
    const reply = await (begins || headers["mcp-session-id"] ? session.handleRequest(request) : current.fetch(request));
    outgoing.writeHead(reply.status, Object.fromEntries(reply.headers)).flushHeaders();
    Readable.from(reply.body ?? []).pipe(outgoing);
  });
  listener.listen(0, "127.0.0.1", () => console.log(`http://127.0.0.1:${listener.address().port}/mcp`));
}

if (process.argv.includes("--http")) listen();
else serveStdio(makeServer);
