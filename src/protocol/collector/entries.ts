import { DAY_MS } from '../../layout/manifest-scripts';
import type { Bytes } from '../../redis/bytes';

// The collector's index is made of sorted sets. Each member, an *entry*, names a key that has data beside it, and its
// score says when to look at that key and why.

/**
 * Why a key is to be looked at. A score is the time, plus an eighth of the reason's index here, so the order is part of
 * the stored format.
 * - `routine`: a day has passed.
 * - `deadline`: its TTL ends, unless it has been renewed.
 * - `overdue`: that time has come, and a collector has claimed the entry.
 * - `empty`: it was empty a day earlier.
 * - `gone`: nothing was left of it a minute earlier.
 */
const REASONS = ['routine', 'deadline', 'overdue', 'empty', 'gone'] as const;
const STEP = 1 / 8;

/** A later time would leave a score no room for its reason. */
const LATEST = 2 ** 48;

export type Reason = (typeof REASONS)[number];

/** When to look at a key, and why. */
export interface Appointment {
  /** Epoch milliseconds. */
  readonly at: number;
  readonly reason: Reason;
}

/** What an entry is about. */
export interface Subject {
  /** Chooses the keeper that looks at the key. What follows a colon is for that keeper to read. */
  readonly kind: string;
  readonly key: Bytes;
}

export interface IndexEntry extends Subject, Appointment {
  /** The sorted set that holds it. */
  readonly list: Bytes;
}

/** The fractional part of a score that has this reason. */
export function fractionOf(reason: Reason): number {
  return REASONS.indexOf(reason) * STEP;
}

export function scoreOf({ at, reason }: Appointment): number {
  return Math.min(Math.floor(at), LATEST) + fractionOf(reason);
}

export function appointmentIn(score: number): Appointment {
  const at = Math.floor(score);
  return { at, reason: REASONS[(score - at) / STEP] ?? 'routine' };
}

export function memberOf({ kind, key }: Subject): Bytes {
  return `${kind} ${key}` as Bytes;
}

/** Reads members with their scores, which come flat in RESP2 and in pairs in RESP3. */
export function indexEntriesIn(list: Bytes, reply: unknown[]): IndexEntry[] {
  const items = reply.flat() as Bytes[];
  const entries: IndexEntry[] = [];
  for (let at = 0; at < items.length; at += 2) {
    const member = items[at]!;
    const space = member.indexOf(' ');
    const subject = { kind: member.slice(0, space), key: member.slice(space + 1) as Bytes };
    entries.push({ list, ...subject, ...appointmentIn(Number(items[at + 1])) });
  }
  return entries;
}

/** When to look next at a key that exists. */
export function nextLook(deadline: number | null, now: number): Appointment {
  return deadline === null ? { at: now + DAY_MS, reason: 'routine' } : { at: deadline, reason: 'deadline' };
}

/** Reads a reply of PEXPIRETIME for a key that exists. */
export function deadlineIn(reply: unknown): number | null {
  return Number(reply) < 0 ? null : Number(reply);
}
