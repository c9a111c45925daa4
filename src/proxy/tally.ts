import type { Keyword } from '../redis/command';

/** Clients choose the names of commands, so the number of those that are counted apart has a limit. */
const MOST_COMMAND_NAMES = 200;
const REFUSED_REPLY = /^-ERR keyshard (TOO_LARGE|OVERLOADED):/;

function countOne(counts: Map<string, number>, name: string): void {
  counts.set(name, (counts.get(name) ?? 0) + 1);
}

/** What the proxy has done since it started. Plain numbers cost a command next to nothing. */
export class Tally {
  commands = 0;
  /** Clients that were closed because they held memory and read nothing. */
  evictions = 0;
  /** Calls that cannot work on a sharded key, by command. */
  readonly unsupported = new Map<string, number>();
  /** Replies that there was no memory for, by the error's code. */
  readonly refusedReplies = new Map([
    ['TOO_LARGE', 0],
    ['OVERLOADED', 0],
  ]);

  /** For an error as it goes to the client. The refusal of a reply may have passed for one of Redis's on its way there. */
  noteErrorFrame(frame: Buffer): void {
    const [, code] = REFUSED_REPLY.exec(frame.toString('latin1', 0, 32)) ?? [];
    if (code !== undefined) countOne(this.refusedReplies, code);
  }

  /** For an error that answers `command`. The refusal of a transaction names the command inside that caused it. */
  noteError(error: Error, command: Keyword): void {
    const { code, commandName = command } = error as { code?: string; commandName?: string };
    if (code !== 'UNSUPPORTED') return;
    const hasRoom = this.unsupported.has(commandName) || this.unsupported.size < MOST_COMMAND_NAMES;
    countOne(this.unsupported, hasRoom ? commandName : 'OTHER');
  }
}
