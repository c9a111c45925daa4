import type { Keyword } from '../redis/command';

/**
 * How many command names are counted separately. The rest count as OTHER, since a client can make up any number of
 * names.
 */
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

  /**
   * Counts an error that goes to the client, if it says that there was no memory for a reply. It is recognised by its
   * text, since on its way here it may have been encoded as if Redis had sent it.
   */
  noteErrorFrame(frame: Buffer): void {
    const [, code] = REFUSED_REPLY.exec(frame.toString('latin1', 0, 32)) ?? [];
    if (code !== undefined) countOne(this.refusedReplies, code);
  }

  /**
   * Counts an error that answers `command`, if its code is UNSUPPORTED. The error of a transaction names the command
   * inside that caused it, and is counted under that name.
   */
  noteError(error: Error, command: Keyword): void {
    const { code, commandName = command } = error as { code?: string; commandName?: string };
    if (code !== 'UNSUPPORTED') return;
    const hasRoom = this.unsupported.has(commandName) || this.unsupported.size < MOST_COMMAND_NAMES;
    countOne(this.unsupported, hasRoom ? commandName : 'OTHER');
  }
}
