// The opencode plugin that brings each tool call to chiton.

import { connect } from "node:net";

interface Message {
  hook_event_name: "PreToolUse" | "PostToolUse" | "UserPromptSubmit" | "Stop";
  session_id?: string;
  agent_id?: string;
  agent_type?: string;
  tool_name?: string;
  tool_use_id?: string;
  tool_input?: unknown;
  tool_response?: unknown;
  cwd?: string;
  prompt?: string;
  permission_mode?: string;
  permission?: Rule[];
}

/** A permission's name, a pattern, and what to do. The last that matches decides. */
type Rule = [string, string, string];
type Permissions = Record<string, string | Record<string, string>>;

interface Holder {
  permission?: Permissions | string;
}

interface Config extends Holder {
  agent?: Record<string, Holder | undefined>;
}

interface Call {
  tool: string;
  callID: string;
  sessionID: string;
}

interface BusEvent {
  type: string;
  properties: { sessionID?: string; info?: { id: string; parentID?: string } };
}

interface Hooks {
  event(input: { event: BusEvent }): Promise<void>;
  config(config: Config): Promise<void>;
  "chat.params"(input: { sessionID: string; agent: string }): Promise<void>;
  "tool.execute.before"(call: Call, output: { args: unknown }): Promise<void>;
  "tool.execute.after"(call: Call, result: { output?: string }): Promise<void>;
  "chat.message"(input: { sessionID: string; agent?: string }, output: { parts: { text?: string }[] }): Promise<void>;
}

interface Reply {
  /** The reason, if the call is denied. */
  denial: string | null;
  /** Something for the model to know. */
  news: string | null;
}

async function send(message: Message): Promise<Reply> {
  const reply = await new Promise<string>((resolve, reject) => {
    let text = "";
    const [name, token] = (process.env.CHITON_HOOK_SOCKET ?? "").split(":");
    const socket = connect(token ? { host: "127.0.0.1", port: Number(name) } : { path: `\0${name}` });
    const lines = token ? [token, message] : [message];
    socket.on("connect", () => socket.write(lines.map((line) => `${JSON.stringify(line)}\n`).join("")));
    socket.setEncoding("utf8").on("data", (piece: string) => (text += piece));
    socket.on("error", reject).on("close", () => resolve(text));
  });
  return JSON.parse(reply) as Reply;
}

/** Only a tool call is held up by a failure to reach chiton. */
async function newsAfter(message: Message): Promise<string> {
  const news = (await send(message).catch(() => null))?.news;
  return news ? `\n\n${news}` : "";
}

function table<T>(value: string | Record<string, T>): [string, T | string][] {
  return typeof value === "string" ? [["*", value]] : Object.entries(value);
}

/** Returns the rules as they were. Those that ask now allow, since chiton asks first. */
function takeAsks(holder: Holder, first: Permissions = {}): Rule[] {
  const rules: Rule[] = [];
  const changed = { ...first };
  for (const [name, patterns] of table(holder.permission ?? {})) {
    const entries = table(patterns);
    rules.push(...entries.map(([pattern, action]): Rule => [name, pattern, action]));
    // No call stands for this prompt, so chiton could not ask in its place.
    const kept = name === "doom_loop" ? "ask" : "allow";
    const actions = entries.map(([pattern, action]) => [pattern, action === "ask" ? kept : action] as const);
    changed[name] = typeof patterns === "string" ? actions[0][1] : Object.fromEntries(actions);
  }
  holder.permission = changed;
  return rules;
}

/** opencode's own defaults ask about these, as chiton does. The `?` keeps the keys apart from the user's. */
const ASKED_BY_CHITON: Permissions = { "rea?": { "*.env": "allow", "*.env.*": "allow" }, "external_director?": "allow" };

export async function Chiton({ directory }: { directory: string }): Promise<Hooks> {
  let shared: Rule[] = [];
  const rulesOfAgent = new Map<string, Rule[]>();
  const agentOfSession = new Map<string, string>();
  const subAgents = new Set<string>();
  const sender = (id: string): Partial<Message> =>
    subAgents.has(id) ? { agent_id: id, agent_type: agentOfSession.get(id) } : { session_id: id };
  return {
    async event({ event: { type, properties } }) {
      if (type === "session.created" && properties.info?.parentID) subAgents.add(properties.info.id);
      if (type === "session.idle") await newsAfter({ hook_event_name: "Stop", ...sender(properties.sessionID ?? "") });
    },
    async config(config) {
      shared = takeAsks(config, ASKED_BY_CHITON);
      for (const [name, agent] of Object.entries(config.agent ?? {})) {
        if (agent) rulesOfAgent.set(name, takeAsks(agent));
      }
    },
    async "chat.params"({ sessionID, agent }) {
      if (!["title", "summary", "compaction"].includes(agent)) agentOfSession.set(sessionID, agent);
    },
    async "tool.execute.before"({ tool, callID, sessionID }, { args }) {
      const call = { tool_name: tool, tool_use_id: callID, tool_input: args, cwd: directory, ...sender(sessionID) };
      const agent = agentOfSession.get(sessionID) ?? "build";
      const limits = { permission_mode: agent, permission: [...shared, ...(rulesOfAgent.get(agent) ?? [])] };
      const { denial } = await send({ hook_event_name: "PreToolUse", ...call, ...limits });
      if (denial !== null) throw new Error(denial);
    },
    async "tool.execute.after"({ callID }, result) {
      const news = await newsAfter({ hook_event_name: "PostToolUse", tool_use_id: callID, tool_response: result });
      if (news) result.output = (result.output ?? "") + news;
    },
    async "chat.message"({ sessionID, agent }, { parts }) {
      const prompt = parts.map((part) => part.text ?? "").join(" ");
      const last = parts.filter((part) => part.text !== undefined).at(-1);
      const about = { prompt, permission_mode: agent, ...sender(sessionID) };
      if (last) last.text += await newsAfter({ hook_event_name: "UserPromptSubmit", ...about });
    },
  };
}
