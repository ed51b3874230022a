"""The OpenVINO engine: conversion, graph rewrites and derived gradients."""
