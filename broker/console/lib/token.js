// The caller's token. It lasts as long as the browser's tab, and is never part of an address.

const KEY = "tidelog.token";

export const token = {
  get: () => sessionStorage.getItem(KEY),
  set: (secret) => sessionStorage.setItem(KEY, secret),
  clear: () => sessionStorage.removeItem(KEY),
};
