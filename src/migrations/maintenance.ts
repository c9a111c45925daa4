import { hasCode, KeyshardError } from '../errors';
import type { Bytes } from '../redis/bytes';
import { addListed } from './effects';

/** One thing that `maintain` did to a key, or did not. */
export interface MaintenanceAction {
  migration: string;
  key: string | Buffer | null;
  /**
   * What happened to the key.
   * - `moved`: it had passed `minSize`, and was sharded or chunked.
   * - `resplit`: it had outgrown its shards, and was given more.
   * - `finished`: its move had lost its runner, and was taken to its end.
   * - `undone`: it had refused a call since `maintain` split it, and was made plain again.
   * - `freed`: old data was removed.
   * - `left`, `failed`: it was left alone, or has a problem. `detail` says why.
   */
  action: 'moved' | 'resplit' | 'finished' | 'undone' | 'freed' | 'left' | 'failed';
  detail: string;
}

export interface MaintenanceReport {
  /** ISO 8601. */
  at: string;
  /** False if another run held the ledger, and so nothing was looked at. */
  ran: boolean;
  /** How many of each action there were. */
  counts: Record<MaintenanceAction['action'], number>;
  bytesFreed: number;
  /** The first 1,000 actions. */
  actions: MaintenanceAction[];
  notices: string[];
}

/** What `maintain` gives each migration, beside its context. */
export interface Maintenance {
  readonly retentionMs: number;
  /**
   * False while the migration is only partly applied or reverted. `maintain` then finishes its moves that are under
   * way, and starts no new ones.
   */
  readonly isApplied: boolean;
  /** Whether a later migration selects this key too. That one then decides what becomes of it. */
  isSuperseded(key: Bytes, type: string): boolean;
  report(key: Bytes | null, action: MaintenanceAction['action'], detail: string, bytesFreed?: number): void;
}

export const DEFAULT_RETENTION_MS = 86_400_000;

export function emptyReport(): MaintenanceReport {
  const counts = { moved: 0, resplit: 0, finished: 0, undone: 0, freed: 0, left: 0, failed: 0 };
  return { at: new Date().toISOString(), ran: false, counts, bytesFreed: 0, actions: [], notices: [] };
}

export function addAction(report: MaintenanceReport, action: MaintenanceAction): void {
  report.counts[action.action]++;
  addListed(report.actions, action);
}

/**
 * Makes an error handler that puts a failure in the report, so that the other keys are still looked after. `key` is
 * null for the failure of a whole migration.
 * The handler rethrows what must end the whole run: an interruption, Redis being unavailable, or any error that is not
 * a KeyshardError. It ignores a key that has just been deleted.
 */
export function reportingFailure(maintenance: Maintenance, key: Bytes | null): (error: unknown) => void {
  return (error) => {
    if (!(error instanceof KeyshardError) || hasCode(error, 'INTERRUPTED', 'UNAVAILABLE')) throw error;
    if (key === null || !hasCode(error, 'KEY_NOT_FOUND')) maintenance.report(key, 'failed', error.message);
  };
}
