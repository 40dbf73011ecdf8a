// The pi extension that brings each tool call to chiton.

import { denialOf, newsAfter } from "./chiton-link.ts";

interface Context {
  cwd: string;
  sessionManager: { getSessionId(): string };
}

interface Call {
  toolName: string;
  toolCallId: string;
  input: unknown;
}

interface Result extends Call {
  content: unknown[];
  isError: boolean;
}

interface Events {
  tool_call: Call;
  tool_result: Result;
  before_agent_start: { prompt: string };
  agent_end: unknown;
}

interface Pi {
  on<Name extends keyof Events>(name: Name, handle: (event: Events[Name], context: Context) => Promise<unknown>): void;
}

export default function chiton(pi: Pi): void {
  pi.on("tool_call", async ({ toolName, toolCallId, input }, { cwd }) => {
    const reason = await denialOf({ tool_name: toolName, tool_use_id: toolCallId, tool_input: input, cwd });
    return reason === null ? undefined : { block: true, reason };
  });
  pi.on("tool_result", async ({ toolCallId, content, isError }) => {
    const hook_event_name = isError ? "PostToolUseFailure" : "PostToolUse";
    const text = await newsAfter({ hook_event_name, tool_use_id: toolCallId, tool_response: content });
    return text ? { content: [...content, { type: "text", text }] } : undefined;
  });
  pi.on("before_agent_start", async ({ prompt }, { sessionManager }) => {
    const content = await newsAfter({ hook_event_name: "UserPromptSubmit", prompt, session_id: sessionManager.getSessionId() });
    return content ? { message: { customType: "chiton", content, display: false } } : undefined;
  });
  pi.on("agent_end", async () => void (await newsAfter({ hook_event_name: "Stop" })));
}
