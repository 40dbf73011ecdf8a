// A server on the official SDK. Its tool `deploy` needs a second round.

import { acceptedContent, inputRequired, McpServer } from "@modelcontextprotocol/server";
import { serveStdio } from "@modelcontextprotocol/server/stdio";

const requestedSchema = { type: "object", properties: { sure: { type: "boolean" } } };

serveStdio(() => {
  const server = new McpServer({ name: "releases", version: "1.0.0" }, { instructions: "Deploy with care." });
  server.registerTool("deploy", {}, async (context) => {
    if (acceptedContent(context.mcpReq.inputResponses, "check")?.sure) return { content: [{ type: "text", text: "deployed" }] };
    return inputRequired({ inputRequests: { check: inputRequired.elicit({ message: "Sure?", requestedSchema }) } });
  });
  server.registerTool("wipe", {}, async () => ({ content: [{ type: "text", text: "wiped" }] }));
  return server;
});
