import { AsyncLocalStorage } from 'node:async_hooks';

/**
 * Runs a function outside whatever request is being served. A client's handshake on a connection of keyshard's own
 * would otherwise become part of the trace of the request that happened to open it.
 */
export const outsideAnyRequest = AsyncLocalStorage.snapshot();
